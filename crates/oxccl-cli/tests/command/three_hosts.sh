# Runs its arguments as the three ranks of a job, each on a host of its own with two NICs of 200 Mbit/s. Host 2's second
# NIC sends at a tenth of that. It must be started in new network and mount namespaces.
set -eu
mount -t tmpfs none /run
for link in 0 1; do ip link add "switch$link" up type bridge; done
for host in 0 1 2; do
  ip netns add "host$host"
  ip -n "host$host" link set lo up
  for link in 0 1; do
    ip link add "port$link$host" up master "switch$link" type veth peer name "eth$link" netns "host$host"
    ip -n "host$host" address add "10.9.$link.$((host + 1))/24" dev "eth$link"
    ip -n "host$host" link set "eth$link" up
    rate=$([ "$host$link" = 21 ] && echo 20 || echo 200)
    tc -n "host$host" qdisc add dev "eth$link" root tbf rate "${rate}mbit" burst 32kb latency 500ms
    until ip -n "host$host" link show "eth$link" | grep -q 'state UP'; do sleep 0.02; done
  done
done
export WORLD_SIZE=3 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 MASTER_ADDR=10.9.0.1 MASTER_PORT=4000 OXCCL_SECRET=$$
start() {
  RANK=$1 ip netns exec "host$1" unshare --uts sh -c 'echo "host$1" > /proc/sys/kernel/hostname; shift; exec "$@"' sh "$@"
}
start 1 "$@" &
start 2 "$@" &
trap wait EXIT
start 0 "$@"
