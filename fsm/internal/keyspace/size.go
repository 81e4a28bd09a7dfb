package keyspace

// What a key, a queue and an item count for besides their bytes: about the memory
// that each takes. Apply enforces these, so changing one changes what an old log means.
const (
	keyCost   = 160
	queueCost = 64
	itemCost  = 32
)

// Size is what the current keys and queues count for against the quota.
func (s *Store) Size() int64 {
	return s.dataBytes + int64(s.keys.Len())*keyCost + int64(s.queues.Len())*queueCost + s.queueItems*itemCost
}
