package runview

import (
	"testing"

	"github.com/stretchr/testify/assert"

	pb "github.com/muster/muster/proto/muster/v1"
)

func TestWaitsAreGroupedByKeyAndHost(t *testing.T) {
	nodes := []Node{
		{Host: "gpu1", Address: "10.0.0.1"}, {Host: "gpu1", Address: "10.0.0.1"},
		{Host: "left", Address: "10.0.0.2"}, {Host: "right", Address: "10.0.0.2"},
	}
	wait := func(key, waiter string, millis int64) *pb.WaitList_Blocked {
		return &pb.WaitList_Blocked{Key: []byte(key), Waiter: waiter, BlockedMs: millis}
	}
	assert.Equal(t, []Blocked{
		{"id", []Waiter{{"gpu1", 2, 900}, {"10.0.0.2", 1, 700}}},
		{"address", []Waiter{{"gpu0", 1, 800}}},
	}, byKey([]*pb.WaitList_Blocked{
		wait("id", "10.0.0.1", 900), wait("address", "gpu0", 800), wait("id", "10.0.0.2", 700), wait("id", "gpu1", 600),
	}, nodes))
}
