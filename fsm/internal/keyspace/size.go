package keyspace

// The overhead in bytes that the quota charges for a key, a queue and a queue item, which is about the memory that each
// takes. Apply uses these costs, so changing one changes how old logs replay.
const (
	keyCost   = 160
	queueCost = 64
	itemCost  = 32
)

// Size returns the bytes that the current keys and queues count against the quota.
func (s *Store) Size() int64 {
	return s.dataBytes + int64(s.keys.Len())*keyCost + int64(s.queues.Len())*queueCost + s.queueItems*itemCost
}
