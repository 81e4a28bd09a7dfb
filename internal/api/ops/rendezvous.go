package ops

import pb "github.com/muster/muster/proto/muster/v1"

// RendezvousCommand is the request that changes a run or a barrier.
func RendezvousCommand(cmd *pb.RendezvousCommand) *pb.Request {
	return &pb.Request{Body: &pb.Request_RendezvousCommand{RendezvousCommand: cmd}}
}

// RendezvousQuery is the request that reads a run or a barrier.
func RendezvousQuery(query *pb.RendezvousQuery) *pb.Request {
	return &pb.Request{Body: &pb.Request_RendezvousQuery{RendezvousQuery: query}}
}

// GetBarrier is the request that lists who is absent from a barrier.
func GetBarrier(name string) *pb.Request {
	return RendezvousQuery(&pb.RendezvousQuery{
		Query: &pb.RendezvousQuery_GetBarrier{GetBarrier: &pb.GetBarrier{Name: name}},
	})
}

// DeleteBarrier is the request that frees a barrier's name.
func DeleteBarrier(name string) *pb.Request {
	return RendezvousCommand(&pb.RendezvousCommand{
		Command: &pb.RendezvousCommand_DeleteBarrier{DeleteBarrier: &pb.DeleteBarrier{Name: name}},
	})
}
