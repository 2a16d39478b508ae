# The first process of every Ray container: the code, then the pre-Ray commands, and only then Ray.
nodeagent_files=/nodeagent/files nodeagent_run=/nodeagent/run
unset -f ray # any-version.sh is for the init container alone.

nodeagent_start() {
    if [ ! -e $nodeagent_run/unpacked ]; then
        mkdir -p $nodeagent_run/code || exit
        if [ -n "${NODEAGENT_ARCHIVE-}" ]; then
            (set -o pipefail; cat "$NODEAGENT_ARCHIVE"* | tar -xzm --no-same-owner -C $nodeagent_run/code) || exit
        fi
        touch $nodeagent_run/unpacked
    fi
    cd $nodeagent_run/code || exit
    source $nodeagent_files/prepare.sh
    touch $nodeagent_run/prepared
    ulimit -n "${RAY_START_ULIMIT_OPEN_FILES:-65536}" 2> /dev/null
    # The operator has written the `ray start` for this pod. start.py runs it without Ray's calls to the outside.
    ray() { exec python $nodeagent_files/start.py $nodeagent_run "" 300 --disable-usage-stats "${@:2}"; }
    eval "$KUBERAY_GEN_RAY_START_CMD"
}

set -m # A process group for it, in which SIGINT is not ignored.
rm -f $nodeagent_run/prepared
if [ -e $nodeagent_run/failed ]; then
    # Kubernetes keeps the exit code and the log of one earlier run only, so there must be no other.
    sleep infinity &
else
    nodeagent_start &
fi
set +m
trap 'kill -- -$!; wait $!; exit 143' TERM
wait $!
code=$?
[ -e $nodeagent_run/prepared ] || touch $nodeagent_run/failed
exit $code
