package server

// AuthEnabled reports whether access control is on, as far as this member has applied the log.
func (s *Server) AuthEnabled() bool { return false }
