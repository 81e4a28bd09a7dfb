package request

import (
	"unicode/utf8"

	"github.com/muster/muster/fsm/checks"
	pb "github.com/muster/muster/proto/muster/v1"
)

// The limits that clients and front ends need to know. Package checks describes them.
const (
	MaxKeyBytes          = checks.MaxKeyBytes
	MaxValueBytes        = checks.MaxValueBytes
	MaxAppendedBytes     = checks.MaxAppendedBytes
	MaxBytes             = checks.MaxBytes
	MaxPrefixCopiesBytes = checks.MaxPrefixCopiesBytes
	MaxDepth             = checks.MaxDepth
	MaxLeaseTTLMillis    = checks.MaxLeaseTTLMillis
	MinLeaseTTLMillis    = checks.MinLeaseTTLMillis
)

// The ways in which a Login fails.
var (
	ErrAuthOff       = checks.ErrAuthOff
	ErrWrongPassword = checks.ErrWrongPassword
)

// Validate returns why req can never succeed, or nil. It applies the state machine's own rules. A stricter rule
// belongs here, where it needs no new cluster version and may use any library.
func Validate(req *pb.Request) *pb.Error { return checks.Validate(req) }

// ValidateWrite also refuses a request that is not of the kind Write.
func ValidateWrite(req *pb.Request) *pb.Error {
	if err := Validate(req); err != nil || KindOf(req) == Write {
		return err
	}
	return pb.Errorf(pb.Code_CODE_INVALID, "only a write can be started without waiting for it")
}

// ValidateWatch is Validate for a watch.
func ValidateWatch(req *pb.WatchRequest) *pb.Error {
	switch err := checks.ValidateRange(req.GetPrefix(), req.GetKey(), req.GetEnd()); {
	case err != nil:
		return err
	case !utf8.ValidString(req.GetCredential()):
		return pb.Errorf(pb.Code_CODE_INVALID, "the credential is not UTF-8")
	case req.GetStartRevision() < 0:
		return pb.Errorf(pb.Code_CODE_INVALID, "the start revision %d is negative", req.GetStartRevision())
	}
	return nil
}
