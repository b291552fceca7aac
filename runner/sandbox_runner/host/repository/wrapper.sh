#!/bin/sh
# `git`, in a sandbox whose work tree has guarded paths. git cannot replace those, and would stop
# halfway. So while a command runs they lie outside a sparse checkout, and afterwards the supervisor
# is asked to bring them up to date. This guards nothing: the mounts and the supervisor do.
# shellcheck disable=SC2154,SC2329  # `git`, `folder` and `number_of` are put in at the next line.
#SETTINGS

options='' count=0 is_value='' command=''
for word; do
  count=$((count + 1))
  case $is_value$word in
    -C | -c | --git-dir | --work-tree | --namespace | --config-env) is_value=value ;;
    -*) ;;
    *) if [ "$is_value" ]; then is_value=''; else command=$word && break; fi ;;
  esac
  options="$options \"\${$count}\""
done

# What a command does with the work tree: it `writes` it, `stages` from it, or `looks` at it.
classify() {
  verb=$1 words=" $* "
  case $1 in
    checkout | switch | merge | rebase | pull | cherry-pick | revert | stash | bisect | clean) does=writes ;;
    reset) case "$* " in *' --hard '* | *' --merge '* | *' --keep '*) does=writes ;; *) does=stages ;; esac ;;
    restore) case "$* " in *' --worktree '* | *' -W '*) does=writes ;; *' --staged '* | *' -S '*) does=stages ;; *) does=writes ;; esac ;;
    add | commit | am) does=stages ;;
    status | diff | diff-index | diff-files | describe) does=looks ;;
    '' | log | show | rev-parse | ls-files | config | branch | fetch | push | remote | cat-file) does=nothing ;;
    worktree | sparse-checkout) does=own ;;
    *) does='' ;;
  esac
}
classify "$command" "$@"
if [ -z "$does" ]; then
  meaning=$(eval "\"\$git\" $options config \"alias.\$command\"" 2>/dev/null)
  case $meaning in
    '!'*) does=writes ;;
    *) classify "${meaning%% *}" "$meaning" "$@" ;;
  esac
fi
case $does in
  '' | nothing) exec "$git" "$@" ;;
  own) exec "$git" -c core.sparseCheckout=false "$@" ;;
esac

places=$(eval "\"\$git\" $options rev-parse --show-toplevel --absolute-git-dir" 2>/dev/null)
top=${places%%
*} directory=${places#*
}
number_of "$top"
sparse=$directory/info/sparse-checkout
marks=$directory/sandbox-marks
[ $does = writes ] && patterns=$folder/$number.guarded || patterns=$folder/$number.apart
if [ -z "$number" ] || [ "${SANDBOX_GIT_TREE-}" = "$top" ] || [ ! -w "$directory" ] ||
  { [ ! -s "$patterns" ] && [ ! -e "$marks" ]; } ||
  { [ -s "$sparse" ] && ! grep -q '^# sandbox' "$sparse"; }; then
  exec "$git" "$@"
fi
export SANDBOX_GIT_TREE="$top"
mine=$folder/$number.$$

here() { "$git" -C "$top" -c core.sparseCheckout=false -c core.quotePath=false "$@" 9<&-; }
marked() { here ls-files -t | sed -n 's/^S //p'; }
mark() { here ls-files -tci -X "$patterns" | sed -n 's/^H //p' | here update-index --skip-worktree --stdin; }
listing() { here ls-files -zsci -X "$folder/$number.guarded"; }
# In a sparse checkout git overwrites an untracked file, where it would otherwise refuse. So if we
# can foresee that, there is no sparse checkout; and where we cannot, the file lies outside it.
untracked() {
  case $verb$words in
    *' --hard '* | checkout*' -f '* | *' --force '* | *' --discard-changes '* | clean*) ;;
    stash*' pop '* | stash*' apply '* | stash*' branch '*) here ls-files -o --exclude-standard -X "$patterns" ;;
    stash*) ;;
    *) here ls-files -o --exclude-standard -X "$patterns" ;;
  esac
}
arriving() {
  case $verb in
    pull) set -- '@{upstream}' ;;
    stash) set -- stash ;;
    reset) set -- HEAD "$@" ;;
  esac
  for word; do
    case $word in -) word='@{-1}' ;; -* | *[=\ ]*) continue ;; esac
    commit=$(here rev-parse -q --verify "$word^{commit}" || here rev-parse -q --verify "origin/$word") || continue
    case $verb in
      merge | pull) here diff --name-only --no-renames --diff-filter=A "HEAD...$commit" ;;
      cherry-pick | stash) here diff --name-only --no-renames --diff-filter=A "$commit^" "$commit" ;;
      reset) here diff --name-only --no-renames --diff-filter=D --cached "$commit" ;;
      checkout | switch | rebase) here diff --name-only --no-renames --diff-filter=A HEAD "$commit" ;;
    esac
  done 2>/dev/null
}
outside() { sed 's/[][*?\\ ]/\\&/g; s,^,!/,' "$@"; }
# Nor may a file take the place of a folder that holds one.
folders_outside() {
  outside "$1" | sed -n ':up
    s,^\(!/.*\)/[^/]*$,\1,p
    t up' | sort -u | sed 'p; s,^!\(.*\),\1/*,'
}
# A sparse checkout removes a file that the user has marked, whatever is in it. So it has a copy.
each_mark() {
  count=0
  while IFS= read -r file; do
    count=$((count + 1))
    "$1" "$top/$file" "$marks.$count"
  done <"$marks"
}
keep() { [ ! -f "$1" ] || cp -p "$1" "$2"; }
put_back() {
  if [ -f "$2" ] && [ ! -e "$1" ]; then mkdir -p "${1%/*}" && mv "$2" "$1"; else rm -f "$2"; fi
}
# The index is the host's too, so only the user's own marks may stay.
unmark() {
  each_mark put_back
  marked | grep -vxFf "$marks" | here update-index --no-skip-worktree --stdin || return
  if [ -L "$sparse" ]; then
    cat "$folder/$number.masks" >"$sparse"
  else
    rm -f "$sparse"
  fi
  rm "$marks"
}

trap : HUP INT QUIT TERM
trap 'rm -f "$mine".*' EXIT
ignored=$(here config --path core.excludesFile) || ignored=${XDG_CONFIG_HOME:-$HOME/.config}/git/ignore
(cd "$top" && cat "$ignored" 2>/dev/null; echo; cat "$patterns") >"$mine.ignore"
set -- -c core.excludesFile="$mine.ignore" "$@"

if [ $does = looks ]; then
  cp -p "${GIT_INDEX_FILE:-$directory/index}" "$mine.index" 2>/dev/null
  export GIT_INDEX_FILE="$mine.index"
  mark && "$git" -c core.sparseCheckout=false "$@"
  exit
fi

exec 9<"$directory"
flock 9 || exit 128
if [ -e "$marks" ]; then unmark || exit 128; fi
marked >"$mine.marks" && cp "$mine.marks" "$marks" || exit 128
set -- -c core.sparseCheckout=false "$@"
if [ $does = writes ]; then
  listing >"$mine.before"
  untracked >"$mine.untracked" || exit 128
  if [ ! -s "$mine.untracked" ] || ! arriving "$@" | grep -qxFf "$mine.untracked"; then
    each_mark keep
    mkdir -p "$directory/info"
    {
      printf '# sandbox\n/*\n'
      folders_outside "$mine.untracked"
      sed 's/^/!/' "$patterns"
      outside "$marks" "$mine.untracked"
    } >"$sparse" || exit 128
    shift 2
    set -- -c core.sparseCheckout=true -c core.sparseCheckoutCone=false -c index.sparse=false \
      -c sparse.expectFilesOutsideOfPatterns=true "$@"
  fi
fi
mark && "$git" "$@" 9<&-
status=$?
if [ -s "$mine.untracked" ]; then
  marked | grep -xFf "$mine.untracked" | sed 's/^/sandbox: git kept this untracked file as a change: /' >&2
fi
unmark || { sleep 1 && unmark; } # An editor's git may have had the lock.

if [ $does = writes ] && listing >"$mine.after" && [ "$(cksum <"$mine.before")" != "$(cksum <"$mine.after")" ]; then
  : >"$mine.new" && mv "$mine.new" "$mine.ask"
  while [ -e "$mine.ask" ]; do sleep 0.01; done
  cat "$mine.said" >&2 2>/dev/null
  here update-index -q --unmerged --refresh >/dev/null 2>&1
fi
exit $status
