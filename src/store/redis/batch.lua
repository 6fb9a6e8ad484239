-- Runs a batch (see batch.rs). Step i acts on KEYS[i], and takes from ARGV a verb and then that
-- verb's arguments. Its reply is false for nothing, 1 for done, or what it read. A last key may
-- have no step (see script.rs).
local call, replies, at, skip = redis.call, {}, 1, 0

-- What a kept value costs beyond its own bytes: its key, and its entry in the ledger.
local OVERHEAD = 400

-- The bytes in use and their limit, as text. Some hosts do not allow INFO.
local function memory()
  local info = redis.pcall('INFO', 'memory')
  if type(info) == 'string' then return info:match('used_memory:(%d+)'), info:match('maxmemory:(%d+)') end
end

-- The bytes left for caches. The last quarter of maxmemory is held back for idempotency records.
local function room()
  local used, limit = memory()
  if not limit or limit == '0' then return math.huge end
  return limit * 0.75 - used
end

-- An agent's cache may take half of the room that it could have, so that some is always left for
-- the next agent's. Entries whose values have expired are the oldest, and so go first.
local function keep(key, life, value, ledger, budget, now)
  local sum = ledger .. ':bytes'
  local held, size = tonumber(call('GET', sum)) or 0, #value + OVERHEAD
  local allowed = math.min(tonumber(budget), (held + room()) / 2)
  -- A few at a time, so that no script runs for long.
  for _ = 1, 4096 do
    if held == 0 or held + size <= allowed then break end
    local oldest = call('ZRANGEBYSCORE', ledger, '-inf', '+inf', 'LIMIT', 0, 1)[1]
    if not oldest then held = 0 break end
    local bytes, name = oldest:match('^(%d+) (.*)')
    call('DEL', name)
    call('ZREM', ledger, oldest)
    held = math.max(held - tonumber(bytes), 0)
  end
  if held + size <= allowed then
    call('SET', key, value, 'PX', life)
    held = held + size * call('ZADD', ledger, now, size .. ' ' .. key)
  end
  local lasts = math.max(tonumber(life), 3600000)
  call('SET', sum, held, 'PX', lasts)
  call('PEXPIRE', ledger, lasts)
end

for i, key in ipairs(KEYS) do
  local verb, a, b, c, d, e = unpack(ARGV, at + 1, at + 6)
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
  elseif verb == 'roomy' then holds = room() > 0
  elseif verb == 'keep' then keep(key, a, b, c, d, e)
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
  elseif verb == 'memory' then reply = {memory()}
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
