# Starts one of the three Redis servers, or its Sentinel: redis-member server FLAGS... | sentinel
#
# Who is primary is the Sentinels' to say. Each start takes the latest word of any of them, this
# pod's own on the volume included, and makes the rest of the configuration anew.
set -eu

name=agent-reach
state=/data/sentinel.conf
self=$POD.$NAMESPACE.svc
members=$(for number in 0 1 2; do echo "${POD%-*}-$number.$NAMESPACE.svc"; done)
others=$(echo "$members" | grep -vxF "$self")
ask="timeout 2 redis-cli --tls --cacert /secret/ca.crt"

saved() {
  awk -v key="$1" '$1 == "sentinel" && $2 == key { print $4 }' $state 2>/dev/null || true
}

# Sets epoch and primary.
find_primary() {
  latest=$(
    {
      echo "-1 ${POD%-*}-0.$NAMESPACE.svc"
      echo "$(saved config-epoch) $(saved monitor)"
      for host in $others; do
        # During a failover a Sentinel has the new epoch and the old address.
        $ask -h "$host" -p 26379 sentinel master $name 2>/dev/null | awk '
          NR % 2 { key = $0; next } { field[key] = $0 }
          END { if (field["flags"] !~ /failover/) print field["config-epoch"], field["ip"] }'
      done
    } | awk 'NF == 2' | sort -n | tail -n 1
  )
  epoch=${latest% *} primary=${latest#* }
  [ "$epoch" -ge 0 ] || epoch=0
}

another_has_data() {
  for host in $others; do
    if $ask -h "$host" info keyspace 2>/dev/null | grep -q keys=; then return 0; fi
  done
  return 1
}

shared_settings() {
  cat /secret/password.conf
  echo "tls-replication yes"
  echo "tls-ca-cert-file /secret/ca.crt"
}

server() {
  # The replicas of a primary that has lost its volume would copy its emptiness.
  while [ "$primary" = "$self" ] && [ ! -d /data/appendonlydir ] && another_has_data; do
    echo "This primary has lost its data: waiting for the Sentinels to promote a replica."
    sleep 1
    find_primary
  done
  {
    shared_settings
    echo "masterauth $REDISCLI_AUTH"
    echo "replica-announce-ip $self"
    echo "replica-serve-stale-data no"
    echo "repl-diskless-sync-delay 0"
    [ "$primary" = "$self" ] || echo "replicaof $primary 6379"
  } >/tmp/redis.conf

  # The preStop hook. A primary stops taking writes, and has another pod's Sentinel replace it.
  cat >/tmp/hand-over.sh <<END
redis-cli -s /tmp/redis.sock role | head -n 1 | grep -qx master || exit 0
redis-cli -s /tmp/redis.sock config set min-replicas-to-write 9
for host in $(echo $others); do
  $ask -h \$host -p 26379 sentinel failover $name | grep -qx OK && exec sleep 3
done
exit 0
END
  exec redis-server /tmp/redis.conf "$@"
}

id_of() {
  echo "$1" | sha1sum | cut -c 1-40
}

sentinel() {
  {
    shared_settings
    cat /secret/sentinel-user.conf - <<END
port 0
unixsocket /tmp/sentinel.sock
tls-port 26379
tls-cert-file /secret/tls.crt
tls-key-file /secret/tls.key
tls-auth-clients no
sentinel myid $(id_of "$self")
sentinel resolve-hostnames yes
sentinel announce-hostnames yes
sentinel announce-ip $self
sentinel monitor $name $primary 6379 2
sentinel config-epoch $name $epoch
sentinel auth-pass $name $REDISCLI_AUTH
sentinel down-after-milliseconds $name 2000
sentinel failover-timeout $name 10000
END
    # Its votes, so that it casts none twice.
    grep -E '^sentinel (current|leader)-epoch ' $state 2>/dev/null || true
    for host in $others; do echo "sentinel known-sentinel $name $host 26379 $(id_of "$host")"; done
    for host in $members; do
      [ "$host" = "$primary" ] || echo "sentinel known-replica $name $host 6379"
    done
  } >$state.new
  mv $state.new $state
  exec redis-server $state --sentinel
}

find_primary
"$@"
