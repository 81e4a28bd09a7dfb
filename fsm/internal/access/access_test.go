package access

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/muster/muster/internal/api/keyrange"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// enabled returns a table with the user "u", who holds the role "r".
func enabled(t require.TestingT) *Table {
	table := NewTable()
	for _, cmd := range []*pb.AuthCommand{
		{Action: pb.AuthCommand_ACTION_ADD_USER, User: Root}, {Action: pb.AuthCommand_ACTION_GRANT_ROLE, User: Root, Role: Root},
		{Action: pb.AuthCommand_ACTION_ADD_USER, User: "u"}, {Action: pb.AuthCommand_ACTION_ADD_ROLE, Role: "r"},
		{Action: pb.AuthCommand_ACTION_GRANT_ROLE, User: "u", Role: "r"}, {Action: pb.AuthCommand_ACTION_ENABLE},
	} {
		require.Nil(t, table.Apply(cmd))
	}
	return table
}

func records(table *Table) (texts []string) {
	for record := range table.Freeze() {
		texts = append(texts, record.String())
	}
	return texts
}

func reloaded(t require.TestingT, table *Table) *Table {
	loaded := NewTable()
	for record := range table.Freeze() {
		require.NoError(t, loaded.Load(record.GetAccess()))
	}
	require.Equal(t, records(table), records(loaded))
	return loaded
}

func TestARangeIsAllowedIfEachOfItsKeysIs(t *testing.T) {
	// Every gap between these bounds holds one of keys.
	bounds := []string{"a", "a\x00", "a/", "a0", "b", "c", "\xff"}
	keys := slices.Clone(bounds)
	for _, bound := range bounds {
		keys = append(keys, bound+"\x00", bound+"\x00\x00")
	}
	selection := rapid.Custom(func(t *rapid.T) *pb.Permission {
		i := rapid.IntRange(0, len(bounds)-1).Draw(t, "key")
		end := rapid.SampledFrom(append([]string{"", keyrange.ToEnd}, bounds[i+1:]...)).Draw(t, "end")
		return &pb.Permission{Kind: pb.Permission_KIND_READ, Key: []byte(bounds[i]), End: []byte(end)}
	})
	rangeOf := func(p *pb.Permission) keyrange.Range { return keyrange.Scope("").Range(p.GetKey(), p.GetEnd()) }
	rapid.Check(t, func(t *rapid.T) {
		table, granted := enabled(t), rapid.SliceOfN(selection, 0, 5).Draw(t, "granted")
		for _, p := range granted {
			require.Nil(t, table.Apply(&pb.AuthCommand{Action: pb.AuthCommand_ACTION_GRANT_PERMISSION, Role: "r", Permission: p}))
		}
		who, err := reloaded(t, table).Identify(&logpb.Principal{CertificateName: "u"})
		require.Nil(t, err)
		for _, p := range rapid.SliceOfN(selection, 10, 10).Draw(t, "asked") {
			asked := rangeOf(p)
			uncovered := slices.ContainsFunc(keys, func(key string) bool {
				return asked.Contains(key) && !slices.ContainsFunc(granted, func(p *pb.Permission) bool { return rangeOf(p).Contains(key) })
			})
			assert.Equal(t, uncovered, who.Read(asked) != nil, "%v", p)
			assert.NotNil(t, who.Write(asked))
		}
	})
}

func TestTokensAreBoundedAndSurviveASnapshot(t *testing.T) {
	table := enabled(t)
	_, revision := table.Password("u")
	digestOf := func(n int) []byte { sum := sha256.Sum256(fmt.Append(nil, n)); return sum[:] }
	issue := func(n int, now int64) *pb.Error {
		return table.Issue(&logpb.IssuedToken{User: "u", PasswordRevision: revision, Digest: digestOf(n), IssuedUnix: now, ExpiresUnix: now + 10})
	}
	valid := func(n int) bool {
		_, err := table.Identify(&logpb.Principal{TokenDigest: digestOf(n)})
		return err == nil
	}
	for n := range maxTokensOfUser + 1 {
		require.Nil(t, issue(n, 0))
	}
	assert.False(t, valid(0))
	assert.True(t, valid(1))

	require.Nil(t, issue(-1, 10))
	table = reloaded(t, table)
	assert.Len(t, table.tokens, 1, "the expired ones are forgotten")
	assert.True(t, valid(-1))

	require.Nil(t, table.Apply(&pb.AuthCommand{Action: pb.AuthCommand_ACTION_SET_PASSWORD, User: "u"}))
	assert.NotNil(t, issue(-2, 10), "its password was checked before the change")
	assert.Empty(t, table.tokens)
}
