// Package rendezvous is the replicated state of runs, their rounds, and barriers.
//
// In this package, a "member" is a node that has ranks in a round, and never a member of the cluster. A run's "epoch"
// counts the changes that concern all its nodes.
package rendezvous

import (
	"fmt"

	pb "github.com/muster/muster/proto/muster/v1"
)

// Host is the rest of the state machine, as this package sees it. Queries may
// call only Now and LeaseRenewedAt.
type Host interface {
	// Now is cluster time in milliseconds.
	Now() int64
	// LeaseRenewedAt is when a live lease was last granted or renewed.
	LeaseRenewedAt(id int64) (millis int64, alive bool)
	// Version is the cluster version of the entry that is being applied.
	Version() uint32
	// NewToken issues a token that never recurs.
	NewToken() *pb.Token
	// DeletePrefix removes the keys and queues below a prefix, in one revision.
	DeletePrefix(prefix string)
	// CheckRoom fails while the store is full.
	CheckRoom() *pb.Error
	// Wake has the queries parked on a topic asked again, once the entry is applied.
	Wake(topic string)
}

// FenceTopic is the topic to wake when a fence stops being valid.
func FenceTopic(fence *pb.Token) string {
	return fmt.Sprint("fence/", fence.GetSerial())
}
