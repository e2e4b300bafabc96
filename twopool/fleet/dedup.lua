-- `Record` of policy/dedup.py, on the server's clock, so that asking and claiming are one step.
-- A record is six big-endian doubles. That is a stored format.
local RECORD, CALL, REPLY = '>dddddd', '>I4BBBBdddddd', '>I4Bdd'
local CALL_SIZE = struct.size(CALL)
local COVERED, WAIT, TICKET, LATEST, OVERTAKEN, FORGOTTEN = 0, 1, 2, 3, 4, 5
local PATIENT, HURRIED, BEHIND = 1, 2, 4
local MOST_UNPACKED = 4000 -- Lua's stack is small

local poll = tonumber(ARGV[2])

-- The last key names this server's clock. The first caller to find no name gives it one.
local clock = tonumber(redis.call('GET', KEYS[#KEYS]))
if not clock then
  redis.call('SET', KEYS[#KEYS], ARGV[3])
  clock = tonumber(ARGV[3])
end

-- Its time never goes back. A caller says how late it must be at least, and if the server's clock
-- was set back, an offset makes up for that, with a second to spare: later is the safe side.
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2] + (tonumber(redis.call('GET', KEYS[#KEYS - 1])) or 0)
local shortfall = tonumber(ARGV[4]) == clock and tonumber(ARGV[5]) - now or 0
if shortfall > 0 then
  redis.call('INCRBY', KEYS[#KEYS - 1], string.format('%d', shortfall + 1000000))
  now = now + shortfall + 1000000
end

local function has(flags, flag) return bit.band(flags, flag) > 0 end

local function load(raw)
  if raw and #raw == 48 then
    local runs, began, busy_until, covers, primary, secondary = struct.unpack(RECORD, raw)
    if began <= now then -- or else the clock has gone back, and the record's times mislead
      return { runs = runs, began = began, busy_until = busy_until, covers = covers,
               [0] = primary, [1] = secondary }
    end
  end
  return { runs = 0, began = 0, busy_until = 0, covers = 0, [0] = 0, [1] = 0 }
end

local function dump(r)
  return struct.pack(RECORD, r.runs, r.began, r.busy_until, r.covers, r[0], r[1])
end

local function begin(r, rules, flags, stamp)
  if stamp < r.covers then return COVERED, 0, 0 end
  local wait = r[rules.pool] - now
  if rules.payload then
    wait = math.min(wait, poll)
  elseif has(flags, PATIENT) and r.busy_until > now then
    wait = math.max(wait, poll)
  end
  if has(flags, BEHIND) or (wait > 0 and not has(flags, HURRIED)) then
    return WAIT, math.max(wait, 0), 0
  end
  r.runs, r.began, r.busy_until = r.runs + 1, now, now + rules.lease
  r[rules.pool] = rules.payload and r.busy_until or now + rules.window
  return TICKET, r.runs, now
end

local function finish(r, rules, succeeded, number, began)
  if rules.payload and r[rules.pool] == began + rules.lease then r[rules.pool] = 0 end
  if succeeded and rules.payload and rules.window > 0 then
    r.covers = math.max(r.covers, now + rules.window)
  elseif succeeded and began <= r.began then
    r.covers = math.max(r.covers, began)
  end
  if number ~= r.runs or began ~= r.began then
    return r.runs > 0 and OVERTAKEN or FORGOTTEN, now, 0
  end
  r.busy_until = 0
  return LATEST, now, 0
end

local stored = {}
for first = 1, #KEYS - 2, MOST_UNPACKED do
  local last = math.min(first + MOST_UNPACKED - 1, #KEYS - 2)
  local found = redis.call('MGET', unpack(KEYS, first, last))
  for index = first, last do stored[KEYS[index]] = found[index - first + 1] end
end

-- A call is for a count of keys, and so is a reply. Neighbours with equal records, as new keys have
-- both before and after their runs, are worked out once.
local replies, done, call, keys = {}, 0, redis.call, KEYS
for at = 1, #ARGV[1], CALL_SIZE do
  -- x and y are a ticket's number and time when finishing, and otherwise a stamp and an age.
  local count, finishing, payload, pool, flags, window, lease, keep, stamp_clock, x, y =
    struct.unpack(CALL, ARGV[1], at)
  local rules = { payload = payload == 1, pool = pool, window = window, lease = lease }
  local last, keep_ms = done + count, string.format('%d', keep)
  while done < last do
    local before, first = stored[keys[done + 1]], done
    local record, kind, a, b = load(before)
    if finishing == 1 then
      kind, a, b = finish(record, rules, flags == 1, x, y)
    else
      kind, a, b = begin(record, rules, flags, x > 0 and stamp_clock == clock and x or now - y)
    end
    local after = kind >= TICKET and dump(record)
    repeat
      done = done + 1
      if after then
        stored[keys[done]] = after
        call('SET', keys[done], after, 'PX', keep_ms)
      end
    until done == last or stored[keys[done + 1]] ~= before
    replies[#replies + 1] = struct.pack(REPLY, done - first, kind, a, b)
  end
end
return { clock, table.concat(replies), now }
