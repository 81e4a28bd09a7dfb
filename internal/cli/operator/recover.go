package operator

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/cli/serverflags"
	"github.com/muster/muster/internal/util/cmdtree"
	"github.com/muster/muster/server"
	"github.com/muster/muster/server/member"
)

type survivorJSON struct {
	Name         string   `json:"name"`
	PeerURLs     []string `json:"peer_urls"`
	Others       []string `json:"other_members"`
	LastTerm     uint64   `json:"last_term"`
	LastIndex    uint64   `json:"last_index"`
	Revision     int64    `json:"revision"`
	Keys         int64    `json:"keys"`
	OldClusterID string   `json:"old_cluster_id"`
	NewClusterID string   `json:"new_cluster_id,omitempty"`
}

func NewRecoverCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "recover --data-dir DIR",
		Short: "Begin a new cluster from one survivor, when a majority is lost for good",
		Long: `Turn a stopped member's data directory into a new cluster of that one member. Start it as before,
and then grow it with 'muster member add'. The old members are refused from then on.

Use it only when a majority will never come back. Writes that had not reached this member are lost,
even if they were acknowledged. Runs that were under way are abandoned, and watches and waits from
before are told to read again. Of several survivors, take the one whose log --dry-run shows to end in
the highest term, and then at the highest index.`,
		Example: "  muster recover --data-dir /var/lib/muster --dry-run\n  muster recover --data-dir /var/lib/muster",
	}
	var peerURLs serverflags.URLList
	dataDir := cmd.Flags().String("data-dir", "", "the survivor's data `directory`")
	dryRun := cmd.Flags().Bool("dry-run", false, "only say what the directory holds, and what could be lost")
	cmd.Flags().Var(&peerURLs, "initial-advertise-peer-urls",
		"where new members will reach this one (default: where the old ones did)")
	clikit.AddJSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *dataDir == "" {
			return cmdtree.Usagef(cmd, "name the survivor's directory with --data-dir")
		}
		survivor, err := server.OpenSurvivor(*dataDir)
		if err != nil {
			return err
		}
		defer survivor.Close()
		if peerURLs != nil {
			survivor.Self.URLs = member.URLs(peerURLs)
		}
		shown := survivorJSONOf(survivor)
		warnOfLosses(cmd, survivor, shown.Others)
		if *dryRun {
			clikit.Notef(cmd, "nothing was changed")
		} else {
			cluster, err := survivor.Recover()
			if err != nil {
				return err
			}
			shown.NewClusterID = fmt.Sprintf("%016x", cluster)
			clikit.Notef(cmd,
				"recovered. Start %s as before, and then grow the cluster with 'muster member add'", shown.Name)
		}
		return clikit.PrintDetails(cmd, shown, append(stateRows(survivor.State),
			[]string{"Member:", shown.Name + " at " + strings.Join(shown.PeerURLs, ",")},
			[]string{"Log ends:", fmt.Sprintf("term %d, index %d", shown.LastTerm, shown.LastIndex)},
			[]string{"Old cluster:", shown.OldClusterID},
			[]string{"New cluster:", cmp.Or(shown.NewClusterID, "-")},
		))
	}
	return cmd
}

func survivorJSONOf(s *server.Survivor) survivorJSON {
	shown := survivorJSON{
		Name: s.Self.Name, PeerURLs: s.Self.URLs, Others: []string{}, LastTerm: s.LastTerm, LastIndex: s.LastIndex,
		Revision: s.State.GetRevision(), Keys: s.State.GetKeys(),
		OldClusterID: fmt.Sprintf("%016x", s.State.GetClusterId()),
	}
	for _, other := range s.Others {
		shown.Others = append(shown.Others, other.Name)
	}
	return shown
}

func warnOfLosses(cmd *cobra.Command, s *server.Survivor, others []string) {
	clikit.Notef(cmd,
		"warning: %s has the log up to revision %d. Any later write is lost, even if it was acknowledged, "+
			"and the last writes that it has are kept, even if they were not", s.Self.Name, s.State.GetRevision())
	if len(others) > 0 {
		clikit.Notef(cmd, "warning: the new cluster leaves out %s. Keep them stopped and wipe their directories: "+
			"a majority of them could go on as the old cluster", strings.Join(others, ", "))
	}
	warnOfMissingCode(cmd, s.Self.Name, s.WithoutCode)
	for _, alarm := range s.State.GetAlarms() {
		clikit.Notef(cmd, "warning: the new cluster forgets this alarm: %v", alarmJSONOf(alarm))
	}
}
