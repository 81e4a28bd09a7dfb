package fsmtest

import (
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/fsm"
	logpb "github.com/muster/muster/proto/muster/log/v1"
)

// Commit applies a scheduler's plan in one stamped entry.
func (l *Log) Commit(plan *logpb.Plan) {
	batch, err := (&logpb.Batch{Commands: []*logpb.Command{{Body: &logpb.Command_Plan{Plan: plan}}}}).MarshalVT()
	require.NoError(l.t, err)
	stamp := &logpb.Stamp{Term: l.Term, TimeMs: l.TimeMillis}
	data, err := fsm.EncodeEntry(l.Version, &logpb.Entry{Stamp: stamp, Batches: [][]byte{batch}})
	require.NoError(l.t, err)
	index := uint64(len(l.Entries) + 1)
	l.Entries = append(l.Entries, Entry{index, l.Term, data})
	_, err = l.target.Apply(index, l.Term, data)
	require.NoError(l.t, err)
}
