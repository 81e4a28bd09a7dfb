// Package backend is the contract between the front ends and the store. A member
// satisfies it directly and the client satisfies it over the network, so one
// front end runs both in a member and in a proxy.
package backend

import (
	"context"

	pb "github.com/muster/muster/proto/muster/v1"
)

// Backend serves native requests.
//
// Every error has a *pb.Error in its chain (see pb.AsError), and also the
// context's error if that is what ended the call. Requests must not be changed
// once passed in, nor responses at all: both are shared, not copied.
type Backend interface {
	// Do runs one request. It is held and retried through elections, and a
	// write is applied at most once.
	Do(ctx context.Context, req *pb.Request) (*pb.Response, error)

	// Start begins a write without waiting for it, and blocks only while too
	// many are in flight. Writes are applied in the order they were started.
	// The caller must call wait, once; ctx covers both steps.
	Start(ctx context.Context, req *pb.Request) (wait func() (*pb.Response, error))

	// OpenWatch starts a watch that lasts until ctx ends.
	OpenWatch(ctx context.Context, req *pb.WatchRequest) WatchStream

	// Identity names the cluster and the member in use, and the latest term
	// heard of. A client that has yet to connect returns zeros.
	Identity() (cluster, member, term uint64)
}

// WatchStream yields a watch's responses. A reader that is slow costs no
// memory, but gets CODE_COMPACTED if history moves on without it.
type WatchStream = interface {
	// Recv blocks for the next response; the first has Created set. An error is
	// final. It is for one goroutine at a time.
	Recv() (*pb.WatchResponse, error)

	// RequestProgress makes Recv return a response without events once the
	// watch has caught up. Any goroutine may call it.
	RequestProgress()
}

// Envelope returns a request whose own fields may be changed. Its body is still
// shared with req.
func Envelope(req *pb.Request) *pb.Request {
	return &pb.Request{
		Prefix: req.GetPrefix(), Fence: req.GetFence(), Serializable: req.GetSerializable(),
		Credential: req.GetCredential(), Confined: req.GetConfined(), Body: req.GetBody(),
	}
}
