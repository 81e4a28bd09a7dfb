package wake

// Lock is a mutex for sections that wait for a disk or a timer. Under testing/synctest a
// goroutine that waits for a sync.Mutex stops the clock, so the holder would never finish.
type Lock chan struct{}

// NewLock returns a lock that is free.
func NewLock() Lock { return make(Lock, 1) }

// Lock waits until the lock is free, and takes it.
func (l Lock) Lock() { l <- struct{}{} }

// Unlock frees the lock.
func (l Lock) Unlock() { <-l }
