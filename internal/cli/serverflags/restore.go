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
	r := &Restored{}
	r.given.addIdentity(cmd.Flags(), "to fill", "restored from the same file")
	AddLogStore(cmd, &r.given.server.LogStore, ` "wal"`)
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
