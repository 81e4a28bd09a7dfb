package storage

import (
	"testing"

	"github.com/stretchr/testify/assert"

	pb "github.com/muster/muster/proto/muster/v1"
)

func TestOnlyTheCloudsOwnHostsNeedNoListing(t *testing.T) {
	t.Setenv(trustedVariable, "")
	azure := func(at string) *pb.CheckpointStorage { return &pb.CheckpointStorage{Type: "azure", AccountUrl: at} }
	for block, trusted := range map[*pb.CheckpointStorage]bool{
		{Type: "s3"}:                                             true,
		{Type: "s3", Region: "eu-west-1"}:                        true,
		{Type: "s3", Region: "x.example/"}:                       false,
		{Type: "s3", EndpointUrl: "https://x.example"}:           false,
		{Type: "gcs"}:                                            true,
		azure("https://Lab.blob.core.windows.net/"):              true,
		azure("http://lab.blob.core.windows.net"):                false,
		azure("https://lab.blob.core.windows.net.example"):       false,
		azure("https://lab.blob.core.windows.net:443@x.example"): false,
		azure("https://x.example/lab.blob.core.windows.net"):     false,
	} {
		assert.Equal(t, trusted, Config{Block: block}.checkTrust() == nil, "%v", block)
	}
}
