-- policy/limits.py, on the server's clock, so that asking and taking are one step.
-- A cap is a hash, and a sorted set of its runs by when each one's lease ends.
local UNUSED, WORKS, FAILS = 0, 2, 3
local NEVER = -1e9

local time = redis.call('TIME')
local offset = tonumber(redis.call('GET', KEYS[3])) or 0 -- see dedup.lua
local now = time[1] - 1.7e9 + (time[2] + offset) / 1e6 -- small enough to keep its digits in JSON
local terms = cjson.decode(ARGV[1])

-- After a flush or a failover, runs are missing here until their workers renew them.
local clock = tonumber(redis.call('GET', KEYS[1])) or 0
if terms.clock ~= 0 and terms.clock ~= clock then
  redis.call('SET', KEYS[2], 1, 'PX', terms.recovery_ms)
end
local is_recovering = redis.call('EXISTS', KEYS[2]) == 1

local caps = {}
local function load(index, settings)
  if not caps[index] then
    local cap = { key = KEYS[index], runs_key = KEYS[index + 1], settings = settings, state = {} }
    local fields = redis.call('HGETALL', cap.key)
    for at = 1, #fields, 2 do cap.state[fields[at]] = fields[at + 1] end
    redis.call('ZREMRANGEBYSCORE', cap.runs_key, '-inf', now)
    cap.runs = redis.call('ZCARD', cap.runs_key)
    caps[index] = cap
  end
  return caps[index]
end

local function get(cap, name, default) return tonumber(cap.state[name]) or default end

local function set(cap, name, value)
  cap.state[name] = value
  redis.call('HSET', cap.key, name, value)
  redis.call('PEXPIRE', cap.key, cap.settings.keep_ms)
end

local function spend(cap, count)
  local rate, full_at = cap.settings, get(cap, 'full_at', NEVER)
  if not rate.per_second then return end
  local spent = (now >= full_at + rate.margin and 0 or get(cap, 'spent', 0)) + count
  local pauses = math.floor(spent / rate.count)
  set(cap, 'spent', spent % rate.count)
  set(cap, 'full_at', math.max(full_at, now) + count / rate.per_second + pauses * rate.margin)
end

local function hold(cap, id)
  if cap.settings.concurrency then
    cap.runs = cap.runs + redis.call('ZADD', cap.runs_key, now + terms.lease, id)
    redis.call('PEXPIRE', cap.runs_key, terms.lease * 1000)
  end
end

local function wait_for(cap, call, may_queue)
  local settings, turn = cap.settings, call.is_primary and 'primary' or 'secondary'
  if not call.is_primary and get(cap, 'primary_until', NEVER) > now then
    return get(cap, 'primary_until') - now
  end
  local is_kept = get(cap, turn .. '_turn_until', NEVER) > now
  local yields = is_kept and cap.state[turn .. '_turn'] ~= terms.caller and 1 or 0
  local wait = 0
  if settings.concurrency and (is_recovering or cap.runs + yields >= settings.concurrency) then
    wait = terms.poll
  end
  if settings.per_second then
    local leave = yields + (call.is_primary and 0 or math.floor(settings.depth / 2))
    local slack = (settings.depth - 1 - leave) / settings.per_second
    wait = math.max(wait, get(cap, 'full_at', NEVER) - now - slack)
  end
  if wait > 0 and call.is_primary then set(cap, 'primary_until', now + wait + terms.head_start) end
  if wait > 0 and may_queue and yields == 0 then
    set(cap, turn .. '_turn', terms.caller)
    set(cap, turn .. '_turn_until', now + wait + terms.head_start)
  end
  return wait
end

local function take(cap, call, id)
  local turn = call.is_primary and 'primary' or 'secondary'
  hold(cap, id)
  spend(cap, 1)
  if cap.state[turn .. '_turn'] == terms.caller then set(cap, turn .. '_turn_until', NEVER) end
end

local function is_open(group) return group and get(group, 'is_open', 0) == 1 or false end

local function acquire(call, route, group, id)
  local may_queue = not call.was_granted
  if group then
    local wait = is_open(group) and get(group, 'probed_at') + call.breaker.cooldown - now or 0
    if wait <= 0 then wait = wait_for(group, call, may_queue) end
    if wait > 0 then return { false, wait, false, is_open(group) } end
  end
  local wait = wait_for(route, call, may_queue)
  if wait > 0 then return { false, wait, true, is_open(group) } end
  call.was_granted = true
  take(route, call, id)
  if group then take(group, call, id) end
  if is_open(group) then set(group, 'probed_at', now) end
  return { true, now, false, is_open(group) }
end

local function judge(group, breaker, began, health)
  local in_outage = is_open(group) or began < get(group, 'closed_at', NEVER)
  if health == WORKS then
    if is_open(group) then
      set(group, 'is_open', 0)
      set(group, 'closed_at', now)
    end
    if get(group, 'failures', 0) > 0 then set(group, 'failures', 0) end
  elseif health == FAILS and not in_outage then
    set(group, 'failures', get(group, 'failures', 0) + 1)
    if get(group, 'failures') >= breaker.failures then
      set(group, 'is_open', 1)
      set(group, 'probed_at', now)
    end
  end
  return in_outage
end

local function release(call, route, group, id, began, is_probe, health)
  for _, cap in ipairs({ route, group or nil }) do
    cap.runs = cap.runs - redis.call('ZREM', cap.runs_key, id)
    if health == UNUSED then spend(cap, -1) end
  end
  if not (group and call.breaker) then return { false, false } end
  if health == UNUSED and is_probe and is_open(group) then set(group, 'probed_at', NEVER) end
  return { judge(group, call.breaker, began, health), is_open(group) }
end

local function renew(_, route, group, id)
  hold(route, id)
  if group then hold(group, id) end
  return {}
end

local actions, replies = { acquire = acquire, release = release, renew = renew }, {}
for _, call in ipairs(cjson.decode(ARGV[2])) do
  local route = load(call.key, call.route)
  for _, run in ipairs(call.runs) do
    local group = run[1] > 0 and load(run[1], call.group)
    if group and not call.breaker then group.state.is_open = 0 end -- it was turned off since
    replies[#replies + 1] = actions[call.action](call, route, group, unpack(run, 2))
  end
end
return cjson.encode(replies)
