-- Runs a batch (see batch.rs). Step i acts on KEYS[i], and takes from ARGV a verb and then that
-- verb's arguments. Its reply is false for nothing, 1 for done, or what it read. A last key may
-- have no step (see script.rs).
local call, replies, at, skip = redis.call, {}, 1, 0

for i, key in ipairs(KEYS) do
  local verb, a, b, c, d = ARGV[at + 1], ARGV[at + 2], ARGV[at + 3], ARGV[at + 4], ARGV[at + 5]
  if not verb then break end
  at = at + 2 + ARGV[at]
  local reply, holds = 1, true
  if skip > 0 then
    reply, skip = false, skip - 1
  elseif verb == 'get' then reply = call('GET', key)
  elseif verb == 'absent' then holds = call('EXISTS', key) == 0
  elseif verb == 'present' then holds = call('EXISTS', key) == 1
  elseif verb == 'equals' then holds = call('GET', key) == b
  elseif verb == 'differs' then holds = call('GET', key) ~= b
  elseif verb == 'fewer' then holds = call('ZCARD', key) < tonumber(b)
  elseif verb == 'atleast' then holds = (tonumber(call('GET', key)) or 0) >= tonumber(b)
  elseif verb == 'set' then call('SET', key, b, 'PX', a)
  elseif verb == 'delete' then call('DEL', key)
  elseif verb == 'expire' then call('PEXPIRE', key, a)
  elseif verb == 'count' then
    call('INCR', key)
    call('PEXPIRE', key, a)
  elseif verb == 'push' then
    call('RPUSH', key, c)
    call('LTRIM', key, -b, -1)
    call('PEXPIRE', key, a)
  elseif verb == 'list' then reply = call('LRANGE', key, 0, -1)
  elseif verb == 'rank' then
    call('ZADD', key, c, d)
    call('ZREMRANGEBYRANK', key, 0, -b - 1)
    call('PEXPIRE', key, a)
  elseif verb == 'unrank' then call('ZREM', key, a)
  elseif verb == 'ranked' then reply = call('ZRANGEBYSCORE', key, '-inf', a, 'LIMIT', 0, b)
  elseif verb == 'latest' then reply = call('ZREVRANGE', key, 0, a - 1, 'WITHSCORES')
  end
  if not holds then
    reply, skip = false, tonumber(a)
  end
  replies[i] = reply
end
return replies
