-- A script by itself, for adoption.py. It makes a shard's state this server's own, unless another worker just has.
--
-- Its fields, in the hash of state.lua:
--   server      the SHA1 of a script that only the process which wrote the state has in its cache
--   identity    the same for all who share the state, until it is emptied

local found, server, identity, is_whole = unpack(ARGV)
if (redis.call('HGET', KEYS[1], 'server') or '') ~= found then return end
if is_whole == '0' then redis.call('UNLINK', unpack(KEYS)) end
redis.call('HSET', KEYS[1], 'server', server)
redis.call('HSETNX', KEYS[1], 'identity', identity)
