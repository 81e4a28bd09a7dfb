package fsm

// Version is the rendezvous table's.
func (h rendezvousHost) Version() uint32 { return h.version }
