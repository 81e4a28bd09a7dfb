package storage

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAHelperOfAnotherReleaseSaysSo(t *testing.T) {
	_, err := greeting{Protocol: helperProtocol + 1}.open(openSharedFS)
	require.ErrorContains(t, err, "muster-sync speaks protocol 2, and muster 3")
}
