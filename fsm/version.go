package fsm

// MaxVersion is the highest cluster version that this build supports.
//
//	1  the first release
//	2  a budget of work for each request; a round's share of the quota; Apply stops at a call's unknown fields;
//	   a job's files follow it, it waits for its last copy, and a node's fault costs it nothing;
//	   a round's store is kept while its ranks may be running
const MaxVersion = 2

// Version is the cluster version, as far as the machine has applied the log. It never falls, and takes no lock.
func (m *Machine) Version() uint32 { return max(m.version.Load(), 1) }
