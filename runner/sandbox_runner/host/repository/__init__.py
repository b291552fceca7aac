"""Let git work in a repository that the host shares, without letting it act on the host.

user       the user's own settings, carried in
writable   one run's repositories, from the plan to the report
in_place   plans the `folder` that both sides share, the private configs and `wrapper.sh`
service    serves those from the host, through:
  config     a private config's changes, of which the `harmless` ones come out
  checkout   guarded files follow git, if `objects` finds them under the user's own `tips`
nested     at exit, disarms a submodule that the command made
astray     at exit, disarms links and paths that lead git to other files
unfinished at exit, disarms a rebase or the like that would run a program
"""
