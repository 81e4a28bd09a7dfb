package auth

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/crypto/bcrypt"

	"github.com/muster/muster/internal/api/request"
)

func TestVerify(t *testing.T) {
	longest, v := strings.Repeat("p", MaxPasswordBytes), NewVerifier()
	hash, err := Hash(t.Context(), longest)
	require.NoError(t, err)
	other, err := Hash(t.Context(), "other")
	require.NoError(t, err)
	for range 2 { // the second time it is remembered
		assert.NoError(t, v.Verify(t.Context(), netip.AddrPort{}, "u", hash, longest))
	}
	assert.Equal(t, request.ErrWrongPassword, v.Verify(t.Context(), netip.AddrPort{}, "u", hash, longest+"more"))
	assert.Equal(t, request.ErrWrongPassword, v.Verify(t.Context(), netip.AddrPort{}, "u", other, longest))
	assert.Equal(t, request.ErrWrongPassword, v.Verify(t.Context(), netip.AddrPort{}, "u", nil, ""))
	assert.ErrorIs(t, bcrypt.CompareHashAndPassword(decoy(), nil), bcrypt.ErrMismatchedHashAndPassword, "the decoy must cost a whole hash")
	for _, hashed := range [][]byte{hash, decoy()} {
		cost, err := bcrypt.Cost(hashed)
		require.NoError(t, err)
		assert.Equal(t, bcrypt.DefaultCost, cost)
	}
}
