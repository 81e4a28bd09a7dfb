package checks

import (
	"strings"

	pb "github.com/muster/muster/proto/muster/v1"
)

// A membership change is not a write, but these limits are frozen too: a log of version 1 may hold a change that a
// client sent with a sequence number, and the error that it got is part of the state.
const (
	maxMemberText = 512
	maxPeerURLs   = 8
)

func (v *validator) memberChange(change *pb.MemberChange) {
	switch change.GetKind() {
	case pb.MemberChange_KIND_ADD, pb.MemberChange_KIND_ADD_LEARNER:
		v.memberName(change.GetName())
		v.peerURLs(change.GetPeerUrls())
		if change.GetId() == 0 {
			v.fail(pb.Code_CODE_INVALID, "a new member needs a random id other than zero")
		}
	case pb.MemberChange_KIND_UPDATE:
		v.peerURLs(change.GetPeerUrls())
	case pb.MemberChange_KIND_PROMOTE, pb.MemberChange_KIND_REMOVE, pb.MemberChange_KIND_MOVE_LEADER:
	default:
		v.fail(pb.Code_CODE_INVALID, "the change of members has no kind, or one that this version does not know")
	}
}

// memberName refuses what --initial-cluster could not hold.
func (v *validator) memberName(name string) {
	v.limit("the member's name", len(name), maxMemberText)
	if strings.ContainsFunc(name, func(r rune) bool { return r == '=' || r == ',' || r == ' ' || !isPrint(r) }) {
		v.fail(pb.Code_CODE_INVALID,
			"the member's name %q has a space, a comma, an equals sign or a control character", name)
	}
}

func (v *validator) peerURLs(urls []string) {
	if len(urls) == 0 || len(urls) > maxPeerURLs {
		v.fail(pb.Code_CODE_INVALID, "a member has 1 to %d peer URLs, not %d", maxPeerURLs, len(urls))
	}
	for _, raw := range urls {
		v.limit("a peer URL", len(raw), maxMemberText)
		if !isPeerURL(raw) {
			v.fail(pb.Code_CODE_INVALID,
				"the peer URL %q is not of the form http://HOST:PORT or https://HOST:PORT", raw)
		}
	}
}
