package sessions

import (
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/require"

	pb "github.com/muster/muster/proto/muster/v1"
)

func TestAKeptErrorIsTruncatedToItsChargedSize(t *testing.T) {
	words := strings.Repeat("é", 5000)
	long := errorReply(pb.Code_CODE_INVALID, "%s", words)
	kept := resultForRetry(nil, long)
	require.Equal(t, resultForRetry(nil, errorReply(pb.Code_CODE_INVALID, "short")).bytes, kept.bytes)
	require.Less(t, kept.reply.SizeVT(), kept.bytes)
	require.True(t, utf8.ValidString(kept.reply.GetError().GetMessage()))
	require.Equal(t, words, long.GetError().GetMessage(), "the first answer is whole")
}
