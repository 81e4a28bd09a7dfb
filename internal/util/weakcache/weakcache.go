// Package weakcache lets goroutines that need the same large value at the same time share one copy.
package weakcache

import (
	"maps"
	"sync"
	"weak"
)

// Cache keeps no value alive. The zero Cache is ready for use.
type Cache[K comparable, V any] struct {
	mu     sync.Mutex
	values map[K]weak.Pointer[V]
}

// Get returns the key's value if anyone still holds it, and else builds it. One value is built at a time.
func (c *Cache[K, V]) Get(key K, build func() *V) *V {
	c.mu.Lock()
	defer c.mu.Unlock()
	value := c.values[key].Value()
	if value == nil {
		if c.values == nil {
			c.values = map[K]weak.Pointer[V]{}
		}
		maps.DeleteFunc(c.values, func(_ K, old weak.Pointer[V]) bool { return old.Value() == nil })
		value = build()
		c.values[key] = weak.Make(value)
	}
	return value
}
