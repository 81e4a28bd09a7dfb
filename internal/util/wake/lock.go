package wake

// Lock is a mutex for sections that wait for a disk or a timer. Under testing/synctest a
// goroutine that waits for a sync.Mutex stops the clock, so the holder would never finish.
type Lock chan struct{}

func NewLock() Lock { return make(Lock, 1) }

func (l Lock) Lock() { l <- struct{}{} }

func (l Lock) Unlock() { <-l }
