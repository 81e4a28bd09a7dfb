package watch

import "github.com/muster/muster/fsm"

type watcherSet = map[*Watcher]struct{}

// watcherIndex finds the watchers of a key. Only ranges that are neither one
// key nor a prefix are searched one by one.
type watcherIndex struct {
	all, irregular  watcherSet
	byKey, byPrefix map[string]watcherSet
	// prefixLengths counts the prefix watchers of each length.
	prefixLengths map[int]int
}

func newWatcherIndex() watcherIndex {
	return watcherIndex{
		all: watcherSet{}, irregular: watcherSet{},
		byKey: map[string]watcherSet{}, byPrefix: map[string]watcherSet{}, prefixLengths: map[int]int{},
	}
}

func (x *watcherIndex) add(w *Watcher) {
	x.all[w] = struct{}{}
	switch {
	case w.keys.Single:
		addTo(x.byKey, w.keys.Start, w)
	case w.keys.IsPrefix():
		addTo(x.byPrefix, w.keys.Start, w)
		x.prefixLengths[len(w.keys.Start)]++
	default:
		x.irregular[w] = struct{}{}
	}
}

func (x *watcherIndex) remove(w *Watcher) {
	delete(x.all, w)
	switch length := len(w.keys.Start); {
	case w.keys.Single:
		removeFrom(x.byKey, w.keys.Start, w)
	case w.keys.IsPrefix():
		removeFrom(x.byPrefix, w.keys.Start, w)
		if x.prefixLengths[length]--; x.prefixLengths[length] == 0 {
			delete(x.prefixLengths, length)
		}
	default:
		delete(x.irregular, w)
	}
}

// mark tells the watchers of a change's key that history has something for them.
func (x *watcherIndex) mark(change fsm.Change) {
	if len(x.all) == 0 {
		return
	}
	key := change.Key()
	for w := range x.byKey[key] {
		w.mark(change.Revision)
	}
	for length := range x.prefixLengths {
		if length > len(key) {
			continue
		}
		for w := range x.byPrefix[key[:length]] {
			w.mark(change.Revision)
		}
	}
	for w := range x.irregular {
		if w.keys.Contains(key) {
			w.mark(change.Revision)
		}
	}
}
