# What runs on each host. `sh -s gputop FLAGS...` reads it from standard input, so the login shell's syntax is no
# problem. Set before it: $command, $interval_ms and $fields. Its control lines start with "#gputop".
# It tries $command, then each gputop that it finds, and then nvidia-smi. Standard input stays open: a line on it ends
# the running program or starts the next, and closing it ends everything.
{
exec 3<&0 </dev/null
shift

# Print a control line.
say() { printf '\n#gputop %s\n' "$*"; }

# Print the given pids and those of all their descendants.
with_descendants() { for each; do echo "$each"; with_descendants $(pgrep -P "$each"); done; }

# End a process and its descendants, even if they are stopped.
kill_tree() { set -- $(with_descendants "$1"); kill -s CONT "$@"; kill "$@"; }

# try KIND PROGRAM...: run a program until it exits or a line comes, report its status, and wait for a line to go on.
try() {
    say "try $1"; say "try $1" >&2
    shift
    "$@" 3<&- &
    child=$!
    { read -r _ <&3; trap '' PIPE; kill_tree $child; } >/dev/null 2>&1 &  # once it has begun, it must end them all
    watcher=$!
    wait $child
    status=$?
    kill -s PIPE $watcher 2>/dev/null  # the one signal that no shell reports
    wait $watcher
    say "exit $status"
    read -r _ <&3 || exit
}

# Print the Slurm job of a pid, if it has one.
job_of() {
    { sed -n 's|.*slurm.*/job_\([0-9]*\).*|\1|p' "/proc/$1/cgroup"
      tr '\0' '\n' <"/proc/$1/environ" | sed -n 's/^SLURM_JOB_ID=//p'; } 2>/dev/null | head -n 1
}

# Print a control line for each process that nvidia-smi lists.
processes() {
    apps=$(nvidia-smi --query-compute-apps=gpu_uuid,pid,used_memory --format=csv,noheader,nounits) || return 0
    echo "$apps" | while IFS=', ' read -r uuid pid memory; do
        [ "$pid" -gt 0 ] || continue
        facts=$(ps -ww -o etimes= -o user:32= -o args= -p "$pid" | tr -d '\n' | cut -c -2000)
        say "process $uuid,$pid,$memory,$(job_of "$pid"),$facts"
    done
    say processes-done
}

# Stream the CSV of nvidia-smi, and list the processes every 5 s.
smi() {
    export TZ=UTC0 LC_ALL=C
    # An older driver names the first field that it does not know.
    until out=$(nvidia-smi --query-gpu="$fields" --format=csv 2>&1); do
        unknown=$(echo "$out" | sed -n 's/.*"\([a-z_.]*\)" is not a valid field.*/\1/p' | head -n 1)
        known=$(echo "$fields" | tr , '\n' | grep -vxF "$unknown" | paste -sd , -)
        [ "$known" != "$fields" ] || break
        fields=$known
    done
    echo "$out" | grep -q ', .*, ' || { echo "$out" >&2; exit 3; }
    processes 2>/dev/null
    printf '%s\n' "$out"
    say rows-done
    $(command -v stdbuf >/dev/null && echo stdbuf -oL) \
        nvidia-smi --query-gpu="$fields" --format=csv -lms "$interval_ms" &
    loop=$!
    while kill -0 $loop; do sleep 5; processes; done 2>/dev/null &
    lister=$!
    wait $loop
    status=$?
    kill_tree $lister 2>/dev/null
    exit $status
}

say "hello $(job_of $$)"
[ -z "$command" ] || try command "$(command -v bash || echo sh)" -c "$command \"\$@\"" sh "$@"
# A shell that is not interactive often lacks these.
PATH=$PATH:$HOME/.local/bin:$HOME/bin:$HOME/.venv/bin:$HOME/miniforge3/bin:$HOME/miniconda3/bin:$HOME/anaconda3/bin
PATH=$PATH:/opt/conda/bin:/usr/local/bin:/usr/local/nvidia/bin:/usr/lib/wsl/lib
folders=$PATH: tried=:
while [ -n "$folders" ]; do
    program=${folders%%:*}/gputop folders=${folders#*:}
    [ -f "$program" ] && [ -x "$program" ] || continue
    real=$(readlink -f "$program")
    case $tried in *:"$real":*) continue; esac
    tried=$tried$real:
    try gputop "$program" "$@"
done
! command -v nvidia-smi >/dev/null || try nvidia-smi smi
say nothing
exit 3
}
