package serverflags

import (
	"cmp"
	"errors"

	"github.com/spf13/cobra"

	"github.com/muster/muster/server"
	"github.com/muster/muster/server/member"
)

// Restored is the flags that describe the member which a backup is restored for.
type Restored struct{ given Member }

// AddRestored adds the flags that `muster snapshot restore` shares with `muster serve`.
func AddRestored(cmd *cobra.Command) *Restored {
	r, flags := &Restored{}, cmd.Flags()
	given := &r.given
	flags.StringVar(&given.server.Name, "name", "default", "this member's `name` in --initial-cluster")
	flags.StringVar(&given.server.DataDir, "data-dir", "", "the `directory` to fill (default NAME.muster)")
	flags.Var(&given.initialCluster, "initial-cluster",
		"every member, as comma-separated NAME=PEER_URL (default: this one alone)")
	flags.Var(&given.advertisePeers, "initial-advertise-peer-urls",
		"where other members reach this one (default: as in --initial-cluster)")
	flags.StringVar(&given.server.ClusterToken, "initial-cluster-token", "etcd-cluster",
		"a `word` that sets this cluster apart from others restored from the same file")
	AddLogStore(cmd, &given.server.LogStore, ` "wal"`)
	return r
}

// Config gives the flags the defaults that they have for a member.
func (r *Restored) Config() (server.Config, error) {
	f := &r.given
	config := f.server
	if config.Name == "" {
		return config, errors.New("--name is empty")
	}
	config.DataDir = cmp.Or(config.DataDir, config.Name+".muster")
	own, err := f.ownPeerAddresses()
	if config.InitialCluster = f.initialCluster.peers(); f.initialCluster == nil {
		config.InitialCluster = []server.Peer{{Name: config.Name, URLs: member.URLs(own)}}
	}
	return config, err
}
