package ops

import pb "github.com/muster/muster/proto/muster/v1"

// Command is the request that changes a run or a barrier.
func Command(cmd *pb.RendezvousCommand) *pb.Request {
	return &pb.Request{Body: &pb.Request_RendezvousCommand{RendezvousCommand: cmd}}
}

// Ask is the request that reads a run or a barrier.
func Ask(query *pb.RendezvousQuery) *pb.Request {
	return &pb.Request{Body: &pb.Request_RendezvousQuery{RendezvousQuery: query}}
}
