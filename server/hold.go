package server

import (
	"context"
	"time"
)

const (
	// holdTime is how long Do holds a call for want of a quorum.
	holdTime = 7 * time.Second
	// Calls that arrive within holdSharing share a deadline: a timer for each
	// would be a tenth of what a call costs.
	holdSharing = 50 * time.Millisecond
)

type hold struct {
	began time.Time
	limit context.Context
	// release is never needed: the limit ends by itself, or with the server.
	release context.CancelFunc
}

// holdLimit returns a context that ends when a call that arrives now has been held long enough.
func (s *Server) holdLimit() context.Context {
	h := s.hold.Load()
	if h == nil || time.Since(h.began) > holdSharing {
		h = &hold{began: time.Now()}
		h.limit, h.release = context.WithTimeout(s.ctx, holdTime)
		s.hold.Store(h)
	}
	return h.limit
}
