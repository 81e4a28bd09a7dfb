package disk

import "github.com/hashicorp/raft"

const (
	cacheEntries = 8192
	cacheBytes   = 16 << 20
)

// entryCache holds the newest entries, which raft reads back to replicate and apply them. The caller does the locking.
type entryCache struct {
	ring       [cacheEntries]raft.Log
	first, end uint64 // it holds [first, end)
	bytes      int
}

func entryBytes(entry *raft.Log) int { return len(entry.Data) + len(entry.Extensions) }

func (c *entryCache) get(index uint64, entry *raft.Log) bool {
	if index < c.first || index >= c.end {
		return false
	}
	*entry = c.ring[index%cacheEntries]
	return true
}

// add appends the next entry. If the cache is empty, the entry may have any index.
func (c *entryCache) add(entry *raft.Log) {
	for c.first < c.end && (c.end-c.first == cacheEntries || c.bytes+entryBytes(entry) > cacheBytes) {
		c.dropOldest()
	}
	if c.first == c.end {
		c.first = entry.Index
	}
	c.ring[entry.Index%cacheEntries] = *entry
	c.end = entry.Index + 1
	c.bytes += entryBytes(entry)
}

// keep drops every entry outside [first, last].
func (c *entryCache) keep(first, last uint64) {
	for c.first < c.end && c.first < first {
		c.dropOldest()
	}
	for c.first < c.end && c.end-1 > last {
		c.end--
		c.clear(c.end)
	}
}

func (c *entryCache) dropOldest() {
	c.clear(c.first)
	c.first++
}

func (c *entryCache) clear(index uint64) {
	slot := &c.ring[index%cacheEntries]
	c.bytes -= entryBytes(slot)
	*slot = raft.Log{}
}
