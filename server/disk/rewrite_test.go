package disk

import (
	"errors"
	"io"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestARewriteThatWasCutShortOpensOnlyToBeRunAgain(t *testing.T) {
	for purpose, other := range map[Rewrite]Rewrite{Restore: Recover, Recover: Restore} {
		t.Run(string(purpose), func(t *testing.T) {
			options := Options{Dir: t.TempDir(), Identity: Identity{ClusterID: 1, MemberID: 2}}
			open := func(purpose Rewrite) (*Store, error) {
				options.Purpose = purpose
				return Open(options)
			}
			rewrite := func(failure error) error {
				store, err := open(purpose)
				require.NoError(t, err)
				defer store.Close()
				return store.Rewrite(purpose, History{Identity: Identity{ClusterID: 3, MemberID: 2}, Index: 9, Save: func(io.Writer) error { return failure }})
			}
			if purpose == Recover {
				_, err := open(Recover)
				require.ErrorContains(t, err, "it holds no member")
				store, err := open("")
				require.NoError(t, err)
				require.NoError(t, store.Close())
			}

			require.ErrorContains(t, rewrite(errors.New("the disk is full")), "the disk is full")
			for _, refused := range []Rewrite{"", other} {
				_, err := open(refused)
				require.ErrorContains(t, err, "'muster "+string(purpose)+"' was cut short")
			}
			require.NoError(t, rewrite(nil))
			store, err := open("")
			require.NoError(t, err)
			defer store.Close()
			require.EqualValues(t, 3, store.Identity.ClusterID)
		})
	}
}
