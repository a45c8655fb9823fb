-- Applies one OperationBatch, as script.py has encoded it. It is the twin of memory.py: change both together.

local known = get(own_field)
local is_in_step = known and known.serial == after and known.seen_ms + DEAF_MS > now and not joining
if not (is_in_step or require('workers').recognise()) then
  set('head', head)  -- which a replica or a user who may not write refuses, so that any batch shows those up
  return finish({true})
end
set(own_field, {serial = serial, seen_ms = now})
if now + SILENCE_MS < head.roll_call_ms then set_head('roll_call_ms', now + SILENCE_MS) end  -- a slower clock

if head.runs_due_ms and head.runs_due_ms <= now then require('leases').advance() end
if head.loaded_due_ms and head.loaded_due_ms <= now then require('loaded').drop_idle() end
if joining then require('workers').join(unpack(joining)) end

local verdicts = {}
for index = 1, #operations do
  local operation = operations[index]
  local verdict = require(operation[1])[operation[2]](unpack(operation, 3))
  if verdict then verdicts[#verdicts + 1] = verdict end
end

local awaited, overdue = {}, {}
if head.absent or head.roll_call_ms <= now then awaited, overdue = require('workers').call_roll() end
return finish({false, verdicts, awaited, overdue, not head.has_leases})
