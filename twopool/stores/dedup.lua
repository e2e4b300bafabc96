-- `Record` of policy/dedup.py, on the server's clock, so that asking and claiming are one step.
-- A record is six big-endian doubles. That is a stored format.
local RECORD, CALL, REPLY = '>dddddd', '>BBBBddddd', '>Bdd'
local COVERED, WAIT, TICKET, LATEST, OVERTAKEN, FORGOTTEN = 0, 1, 2, 3, 4, 5

local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local poll = tonumber(ARGV[2])

local function load(key)
  local raw = redis.call('GET', key)
  if raw and #raw == 48 then
    local runs, began, busy_until, covers, primary, secondary = struct.unpack(RECORD, raw)
    if began <= now then -- or else the clock has gone back, and the record's times mislead
      return { runs = runs, began = began, busy_until = busy_until, covers = covers,
               [0] = primary, [1] = secondary }
    end
  end
  return { runs = 0, began = 0, busy_until = 0, covers = 0, [0] = 0, [1] = 0 }
end

local function save(key, r, keep)
  local raw = struct.pack(RECORD, r.runs, r.began, r.busy_until, r.covers, r[0], r[1])
  redis.call('SET', key, raw, 'PX', string.format('%d', keep))
end

local function begin(r, rules, patient, hurried, stamp, age)
  if (stamp > 0 and stamp or now - age) < r.covers then return COVERED, 0, 0 end
  local wait = r[rules.pool] - now
  if rules.payload then
    wait = math.min(wait, poll)
  elseif patient and r.busy_until > now then
    wait = math.max(wait, poll)
  end
  if wait > 0 and not hurried then return WAIT, wait, 0 end
  r.runs, r.began, r.busy_until = r.runs + 1, now, now + rules.lease
  r[rules.pool] = rules.payload and r.busy_until or now + rules.window
  return TICKET, r.runs, now
end

local function finish(r, rules, succeeded, number, began)
  if rules.payload then r[rules.pool] = 0 end
  if succeeded then
    r.covers = math.max(r.covers, rules.payload and rules.window > 0 and now + rules.window or began)
  end
  if number ~= r.runs or began ~= r.began then return r.runs > 0 and OVERTAKEN or FORGOTTEN, now, 0 end
  r.busy_until = 0
  return LATEST, now, 0
end

local replies, at = {}, 1
for index, key in ipairs(KEYS) do
  local finishing, payload, pool, flags, window, lease, keep, x, y
  finishing, payload, pool, flags, window, lease, keep, x, y, at = struct.unpack(CALL, ARGV[1], at)
  local rules = { payload = payload == 1, pool = pool, window = window, lease = lease }
  local record, kind, a, b = load(key)
  if finishing == 1 then
    kind, a, b = finish(record, rules, flags == 1, x, y)
  else
    kind, a, b = begin(record, rules, flags % 2 == 1, flags >= 2, x, y)
  end
  if kind >= TICKET then save(key, record, keep) end
  replies[index] = struct.pack(REPLY, kind, a, b)
end
return table.concat(replies)
