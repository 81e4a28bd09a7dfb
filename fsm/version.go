package fsm

// MaxVersion is the highest cluster version that this build supports.
//
//	1  the first release
//	2  a work budget for each request; a round's share of the quota; Apply stops at a call's unknown fields;
//	   a job's files move with it, a job waits for its last upload, and a node failure uses none of its retries;
//	   a round's store is kept while its ranks may be running
const MaxVersion = 2

// Version returns the cluster version as of the last applied entry. It never decreases, and takes no lock.
func (m *Machine) Version() uint32 { return max(m.version.Load(), 1) }
