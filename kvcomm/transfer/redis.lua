-- The accounts of a pipe. A message is known by a random ticket, and its header, under its name, begins with that.
-- ARGV: the keys' prefix, an operation, and its arguments. Times are in milliseconds, on the server's clock.
local base, operation = ARGV[1], ARGV[2]
local sizes, expiries = base .. 'sizes', base .. 'expiries'
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function held() return tonumber(redis.call('HGET', sizes, 'total') or 0) end

local function release(ticket)
  if redis.call('ZREM', expiries, ticket) == 1 then
    redis.call('HINCRBY', sizes, 'total', 0 - tonumber(redis.call('HGET', sizes, ticket) or 0))
    redis.call('HDEL', sizes, ticket)
  end
  if redis.call('EXISTS', expiries) == 0 then redis.call('DEL', sizes) end
  redis.call('UNLINK', base .. 'data:' .. ticket)
end

-- Remove the message under a name, if it has this ticket or none is given.
local function withdraw(name, ticket)
  local header = redis.call('LINDEX', base .. 'head:' .. name, 0)
  if header and (not ticket or header:sub(1, 32) == ticket) then
    redis.call('DEL', base .. 'head:' .. name)
    release(header:sub(1, 32))
  end
end

-- The accounts expire with the last message, so that nothing is left if nobody comes back.
local function keep(ticket, ttl)
  redis.call('ZADD', expiries, now + ttl, ticket)
  redis.call('PEXPIRE', base .. 'data:' .. ticket, ttl)
  local last = redis.call('ZRANGE', expiries, -1, -1, 'WITHSCORES')[2]
  redis.call('PEXPIREAT', expiries, last)
  redis.call('PEXPIREAT', sizes, last)
end

for _, ticket in ipairs(redis.call('ZRANGEBYSCORE', expiries, 0, now)) do release(ticket) end

local name, ticket = ARGV[3], ARGV[4]
if operation == 'reserve' then
  withdraw(name)
  if held() + tonumber(ARGV[6]) > tonumber(ARGV[7]) then return 0 end
  redis.call('HSET', sizes, ticket, ARGV[6])
  redis.call('HINCRBY', sizes, 'total', ARGV[6])
  keep(ticket, tonumber(ARGV[5]))
elseif operation == 'publish' then
  if not redis.call('ZSCORE', expiries, ticket) then
    release(ticket)
    return 0
  end
  withdraw(name)
  keep(ticket, tonumber(ARGV[5]))
  redis.call('RPUSH', base .. 'head:' .. name, ticket .. ARGV[6])
  redis.call('PEXPIRE', base .. 'head:' .. name, ARGV[5])
elseif operation == 'release' then
  withdraw(name, ticket)
  release(ticket)
elseif operation == 'usage' then
  return { redis.call('ZCARD', expiries), held() }
end
return 1
