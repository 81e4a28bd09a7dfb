package request

import (
	"github.com/dustin/go-humanize"

	pb "github.com/muster/muster/proto/muster/v1"
)

// ReplyKeyBytes is about the memory that a key or an event takes in a reply that is not yet encoded.
const ReplyKeyBytes = 256

// MaxReplyBytes bounds the reply to a read on a server with so much memory: both its size when
// encoded, and its keys at ReplyKeyBytes each.
func MaxReplyBytes(memoryBytes int64) int64 { return min(memoryBytes/8, 1<<30) }

// ReplyTooLarge is the error of a read whose reply would pass MaxReplyBytes.
func ReplyTooLarge(limit int64) *pb.Error {
	return pb.Errorf(pb.Code_CODE_TOO_LARGE, "the result is over the limit of %s or %d keys, "+
		"which follows from --memory-limit; ask for it in pages", humanize.IBytes(uint64(limit)), limit/ReplyKeyBytes)
}
