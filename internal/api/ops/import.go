package ops

import (
	pb "github.com/muster/muster/proto/muster/v1"
)

// BeginImport is the request that begins an import of a store at a revision.
func BeginImport(revision int64) *pb.Request {
	return importStep(&pb.Import{Step: &pb.Import_Begin_{Begin: &pb.Import_Begin{Revision: revision}}})
}

// StageImport is the request that adds a chunk to an import.
func StageImport(id *pb.Token, chunk *pb.Import_Chunk) *pb.Request {
	return importStep(&pb.Import{Id: id, Step: &pb.Import_Chunk_{Chunk: chunk}})
}

// CommitImport is the request that makes an import visible.
func CommitImport(id *pb.Token, keys, leases int64) *pb.Request {
	return importStep(&pb.Import{
		Id: id, Step: &pb.Import_Commit_{Commit: &pb.Import_Commit{Keys: keys, Leases: leases}},
	})
}

// AbortImport is the request that drops an import.
func AbortImport(id *pb.Token) *pb.Request {
	return importStep(&pb.Import{Id: id, Step: &pb.Import_Abort_{Abort: &pb.Import_Abort{}}})
}

func importStep(step *pb.Import) *pb.Request {
	return &pb.Request{Body: &pb.Request_Import{Import: step}}
}
