package operator

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/util/cmdtree"
	"github.com/muster/muster/internal/util/lists"
	pb "github.com/muster/muster/proto/muster/v1"
)

type alarmJSON struct {
	Kind     string `json:"kind"`
	MemberID string `json:"member_id"`
	Detail   string `json:"detail"`
}

func (a alarmJSON) String() string { return a.Kind + ": " + a.Detail }

func alarmJSONOf(alarm *pb.Alarm) alarmJSON {
	return alarmJSON{alarm.Word(), fmt.Sprintf("%016x", alarm.GetMemberId()), alarm.GetDetail()}
}

func NewAlarmCommand() *cobra.Command {
	return cmdtree.Group(&cobra.Command{
		Use:     "alarm",
		Short:   "List the cluster's alarms, or clear them",
		Example: "  muster alarm list\n  muster alarm disarm",
	},
		clikit.NewQuery("list", "Print each alarm on a line", "muster alarm list --json", currentAlarms,
			func(cmd *cobra.Command, alarms []*pb.Alarm) error {
				return printAlarms(cmd, alarms, "there are no alarms")
			}),
		newAlarmDisarmCommand())
}

func newAlarmDisarmCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "disarm",
		Short: "Clear the CORRUPT alarms, and print them",
		Long: `Clear the CORRUPT alarms, and print them. Replace the member that an alarm names first:
once it is cleared, that member serves clients again, until the next comparison raises it again.
NOSPACE clears by itself when there is room.`,
		Example: "  muster alarm disarm",
	}
	flags := clikit.AddClientFlags(cmd, clikit.DefaultTimeout)
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, _ []string) error {
		alarms, err := currentAlarms(c, ctx)
		if err != nil {
			return err
		}
		var cleared []*pb.Alarm
		for _, alarm := range alarms {
			if alarm.GetKind() != pb.Alarm_KIND_CORRUPT {
				clikit.Notef(cmd, "%s stays until its cause is resolved", alarm.Word())
				continue
			}
			disarm := &pb.Request{Body: &pb.Request_SetAlarm{SetAlarm: &pb.SetAlarm{Alarm: alarm, Clear: true}}}
			if _, err := c.Do(ctx, disarm); err != nil {
				return err
			}
			cleared = append(cleared, alarm)
		}
		return printAlarms(cmd, cleared, "")
	})
	return cmd
}

// currentAlarms makes the member catch up first, if it can.
func currentAlarms(c *client.Client, ctx context.Context) ([]*pb.Alarm, error) {
	status, err := c.Status(ctx)
	if err != nil || status.GetTrouble() != "" {
		return status.GetAlarms(), err
	}
	if _, err := c.Do(ctx, ops.Batch()); err != nil {
		return nil, err
	}
	status, err = c.Status(ctx)
	return status.GetAlarms(), err
}

func printAlarms(cmd *cobra.Command, alarms []*pb.Alarm, ifEmpty string) error {
	shown := lists.Map(alarms, alarmJSONOf)
	rows := lists.Map(shown, func(a alarmJSON) []string { return []string{a.Kind, a.MemberID, a.Detail} })
	return clikit.PrintList(cmd, shown, rows, ifEmpty)
}
