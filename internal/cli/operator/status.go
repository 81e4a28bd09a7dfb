package operator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/util/lists"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

// otherEndpointsTimeout is how long the other endpoints get, once one has reported trouble.
const otherEndpointsTimeout = time.Second

type statusJSON struct {
	Healthy      bool         `json:"healthy"`
	Trouble      string       `json:"trouble,omitempty"`
	ClusterID    string       `json:"cluster_id"`
	ReportedBy   string       `json:"reported_by"`
	Version      string       `json:"version"`
	Leader       string       `json:"leader"`
	Term         uint64       `json:"term"`
	Revision     int64        `json:"revision"`
	Keys         int64        `json:"keys"`
	Leases       int64        `json:"leases"`
	DataBytes    int64        `json:"data_bytes"`
	HistoryBytes int64        `json:"history_bytes"`
	UsedBytes    int64        `json:"used_bytes"`
	QuotaBytes   int64        `json:"quota_bytes"`
	Members      []memberJSON `json:"members"`
	Alarms       []alarmJSON  `json:"alarms"`
	// ClusterVersion cannot rise until the members in VersionHeldBy are upgraded, or answer.
	ClusterVersion uint32   `json:"cluster_version"`
	VersionHeldBy  []string `json:"cluster_version_held_by"`
}

func NewStatusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:        "status",
		Short:      "Show the members, the leader and the cluster's health",
		SuggestFor: []string{"health", "endpoint"},
		Long: `Show the members, the leader and the cluster's health, as one member sees them.
Exit with 3 if no endpoint can serve.`,
		Example: "  muster status\n  muster status --endpoints 10.0.0.1:2379,10.0.0.2:2379,10.0.0.3:2379",
	}
	flags := clikit.AddClientFlags(cmd, clikit.DefaultTimeout)
	cmd.RunE = flags.Run(func(ctx context.Context, _ *client.Client, _ []string) error {
		status, err := bestStatus(ctx, flags.ClusterFlags, flags.EndpointsOrDefault())
		if err != nil {
			return err
		}
		if err = printStatus(cmd, statusJSONOf(status)); err == nil && status.GetTrouble() != "" {
			err = clikit.ExitErrorf(clikit.ExitNoCluster, "%s", status.GetTrouble())
		}
		return err
	})
	return cmd
}

// bestStatus asks every endpoint, and prefers a member that can serve: one that
// is cut off knows little about the rest.
func bestStatus(ctx context.Context, f *clikit.ClusterFlags, endpoints []string) (*pb.Status, error) {
	ctx, enough := context.WithCancel(ctx)
	defer enough()
	answers, errs := make([]*pb.Status, len(endpoints)), make([]error, len(endpoints))
	var asking sync.WaitGroup
	for i, endpoint := range endpoints {
		asking.Go(func() {
			if answers[i], errs[i] = statusAt(ctx, f, endpoint); errs[i] != nil {
				return
			}
			if answers[i].GetTrouble() == "" {
				enough()
			}
			time.AfterFunc(otherEndpointsTimeout, enough)
		})
	}
	asking.Wait()
	for _, answer := range answers {
		if answer != nil && answer.GetTrouble() == "" {
			return answer, nil
		}
	}
	if troubled := cmp.Or(answers...); troubled != nil {
		return troubled, nil
	}
	if errors.Is(errs[0], client.ErrUnauthenticated) { // every member would give the same error
		return nil, errs[0]
	}
	return nil, errors.Join(errs...)
}

func statusAt(ctx context.Context, f *clikit.ClusterFlags, endpoint string) (*pb.Status, error) {
	pinned := *f
	pinned.FixedEndpoints = true
	c, err := pinned.NewClient([]string{endpoint})
	if err != nil {
		return nil, err
	}
	defer c.Close()
	for {
		// Within a second, a member without a leader finds one or reports trouble.
		status, err := c.Status(ctx)
		if err != nil || status.GetLeaderId() != 0 || status.GetTrouble() != "" {
			return status, err
		}
		wake.After(ctx, 50*time.Millisecond)
	}
}

func statusJSONOf(status *pb.Status) statusJSON {
	shown := statusJSON{
		Healthy:      status.GetTrouble() == "",
		Trouble:      status.GetTrouble(),
		ClusterID:    fmt.Sprintf("%016x", status.GetClusterId()),
		Version:      status.GetVersion(),
		Term:         status.GetTerm(),
		Revision:     status.GetRevision(),
		Keys:         status.GetKeys(),
		Leases:       status.GetLeases(),
		DataBytes:    status.GetDataBytes(),
		HistoryBytes: status.GetHistoryBytes(),
		UsedBytes:    status.GetUsedBytes(),
		QuotaBytes:   status.GetQuotaBytes(),
		Alarms:       lists.Map(status.GetAlarms(), alarmJSONOf),

		ClusterVersion: max(status.GetClusterVersion(), 1),
		VersionHeldBy:  []string{},
	}
	for _, member := range status.GetMembers() {
		if member.GetId() == status.GetLeaderId() {
			shown.Leader = member.GetName()
		}
		if member.GetId() == status.GetMemberId() {
			shown.ReportedBy = member.GetName()
		}
		if member.GetHoldsVersionBack() {
			shown.VersionHeldBy = append(shown.VersionHeldBy, clikit.MemberName(member))
		}
		shown.Members = append(shown.Members, memberJSONOf(member, status.GetLeaderId()))
	}
	return shown
}

func printStatus(cmd *cobra.Command, status statusJSON) error {
	reachable := 0
	for _, member := range status.Members {
		if member.Reachable {
			reachable++
		}
	}
	health := "healthy"
	switch {
	case !status.Healthy:
		health = "not serving"
	case len(status.Alarms) > 0:
		health = "alarmed"
	case reachable < len(status.Members):
		health = "degraded"
	}
	size := humanize.IBytes(uint64(status.UsedBytes))
	if status.QuotaBytes > 0 {
		size += " of " + humanize.IBytes(uint64(status.QuotaBytes))
	}
	version := fmt.Sprint(status.ClusterVersion)
	if len(status.VersionHeldBy) > 0 {
		version += ", until these members are upgraded and running: " + strings.Join(status.VersionHeldBy, ", ")
	}
	summary := [][]string{
		{
			"Health:", fmt.Sprintf("%s; %s reaches %d of %d members",
				health, status.ReportedBy, reachable, len(status.Members)),
		},
		{"Leader:", fmt.Sprintf("%s, in term %d", cmp.Or(status.Leader, "none"), status.Term)},
		{"Revision:", fmt.Sprint(status.Revision)},
		{"Keys:", fmt.Sprintf("%d (%s, and %s of history)", status.Keys,
			humanize.IBytes(uint64(status.DataBytes)), humanize.IBytes(uint64(status.HistoryBytes)))},
		{"Size:", size},
		{"Leases:", fmt.Sprint(status.Leases)},
		{"Cluster:", fmt.Sprintf("%s, muster %s", status.ClusterID, status.Version)},
		{"Version:", version},
	}
	for _, alarm := range status.Alarms {
		summary = append(summary, []string{"Alarm:", alarm.String()})
	}
	return clikit.PrintDetails(cmd, status, slices.Concat(summary, [][]string{nil}, memberRows(status.Members)))
}
