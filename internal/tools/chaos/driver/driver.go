// Package driver lets one workload speak three protocols. It translates native requests to etcd's API or TCPStore's, as
// far as each can express them, and translates the responses back. It shares no code with the front ends.
package driver

import (
	"context"

	"github.com/muster/muster/internal/api/backend"
	pb "github.com/muster/muster/proto/muster/v1"
)

type Protocol string

const (
	Native   Protocol = "native"
	Etcd     Protocol = "etcd"
	TCPStore Protocol = "TCPStore"
)

// Store is the part of backend.Backend that a workload needs. It is safe for concurrent use.
type Store interface {
	Do(ctx context.Context, req *pb.Request) (*pb.Response, error)
	OpenWatch(ctx context.Context, req *pb.WatchRequest) backend.WatchStream
}

type Client struct {
	Store
	Protocol Protocol
	// Route says where it connects, such as "to m2".
	Route string
	// Tied clients stay with one member even when it is partitioned, deposed or behind. The others fail over.
	Tied bool
	// LongTimeout clients wait far longer than a member holds a call. In an outage the member therefore gives up
	// first, and the client's library decides whether to retry.
	LongTimeout bool
}

func (c Client) String() string {
	if c.LongTimeout {
		return "long-timeout " + string(c.Protocol) + " " + c.Route
	}
	return string(c.Protocol) + " " + c.Route
}

// notSent is the error of a call that never left this process.
func notSent(cause error) error { return pb.Errorf(pb.Code_CODE_UNREACHABLE, "not sent: %v", cause) }

// unanswered is the error of a call that may have been applied, or may yet be.
func unanswered(cause error) error {
	return &pb.Error{Code: pb.Code_CODE_TIMEOUT, Message: cause.Error(), OutcomeUnknown: true}
}
