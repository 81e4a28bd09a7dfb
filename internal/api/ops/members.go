package ops

import (
	"math/rand/v2"

	pb "github.com/muster/muster/proto/muster/v1"
)

// ListMembers asks for the members that the cluster has agreed on.
func ListMembers() *pb.Request {
	return &pb.Request{Body: &pb.Request_ListMembers{ListMembers: &pb.ListMembers{}}}
}

// ChangeMembers asks for one change.
func ChangeMembers(change *pb.MemberChange) *pb.Request {
	return &pb.Request{Body: &pb.Request_ChangeMembers{ChangeMembers: change}}
}

// NewMember is the change that adds a member, under a new id.
func NewMember(name string, peerURLs []string, staysLearner bool) *pb.MemberChange {
	change := &pb.MemberChange{
		Kind: pb.MemberChange_KIND_ADD, Id: max(rand.Uint64(), 1), Name: name, PeerUrls: peerURLs,
	}
	if staysLearner {
		change.Kind = pb.MemberChange_KIND_ADD_LEARNER
	}
	return change
}

// FindMember returns the member with an id, or nil.
func FindMember(members []*pb.Member, id uint64) *pb.Member {
	for _, member := range members {
		if member.GetId() == id {
			return member
		}
	}
	return nil
}
