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
if [ $does = writes ]; then
  listing >"$mine.before"
  each_mark keep
  mkdir -p "$directory/info"
  {
    printf '# sandbox\n/*\n'
    sed 's/^/!/' "$patterns"
    sed 's/[][*?\\ ]/\\&/g; s,^,!/,' "$marks"
  } >"$sparse" || exit 128
  set -- -c core.sparseCheckout=true -c core.sparseCheckoutCone=false -c index.sparse=false \
    -c sparse.expectFilesOutsideOfPatterns=true "$@"
else
  set -- -c core.sparseCheckout=false "$@"
fi
mark && "$git" "$@" 9<&-
status=$?
unmark || { sleep 1 && unmark; } # An editor's git may have had the lock.

if [ $does = writes ] && listing >"$mine.after" && [ "$(cksum <"$mine.before")" != "$(cksum <"$mine.after")" ]; then
  : >"$mine.new" && mv "$mine.new" "$mine.ask"
  while [ -e "$mine.ask" ]; do sleep 0.01; done
  cat "$mine.said" >&2 2>/dev/null
  here update-index -q --unmerged --refresh >/dev/null 2>&1
fi
exit $status
