package operator

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/util/cmdtree"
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

func alarmsJSONOf(status *pb.Status) []alarmJSON {
	shown := []alarmJSON{}
	for _, alarm := range status.GetAlarms() {
		shown = append(shown, alarmJSONOf(alarm))
	}
	return shown
}

func NewAlarmCommand() *cobra.Command {
	return cmdtree.Group(&cobra.Command{
		Use:     "alarm",
		Short:   "List the cluster's alarms, or clear them",
		Example: "  muster alarm list\n  muster alarm disarm",
	}, newAlarmListCommand(), newAlarmDisarmCommand())
}

func newAlarmListCommand() *cobra.Command {
	cmd, flags := clikit.NewCommand("list", "Print each alarm on a line", "muster alarm list --json")
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, _ []string) error {
		status, err := currentStatus(ctx, c)
		if err != nil {
			return err
		}
		if len(status.GetAlarms()) == 0 {
			clikit.Notef(cmd, "there are no alarms")
		}
		return printAlarms(cmd, alarmsJSONOf(status), flags.JSON)
	})
	return cmd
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
		status, err := currentStatus(ctx, c)
		if err != nil {
			return err
		}
		var cleared []alarmJSON
		for _, alarm := range status.GetAlarms() {
			if alarm.GetKind() != pb.Alarm_KIND_CORRUPT {
				clikit.Notef(cmd, "%s stays until its cause is resolved", alarm.Word())
				continue
			}
			disarm := &pb.Request{Body: &pb.Request_SetAlarm{SetAlarm: &pb.SetAlarm{Alarm: alarm, Clear: true}}}
			if _, err := c.Do(ctx, disarm); err != nil {
				return err
			}
			cleared = append(cleared, alarmJSONOf(alarm))
		}
		return printAlarms(cmd, cleared, flags.JSON)
	})
	return cmd
}

// currentStatus makes the member catch up first, if it can.
func currentStatus(ctx context.Context, c *client.Client) (*pb.Status, error) {
	status, err := c.Status(ctx)
	if err != nil || status.GetTrouble() != "" {
		return status, err
	}
	if _, err := c.Do(ctx, ops.Batch()); err != nil {
		return nil, err
	}
	return c.Status(ctx)
}

func printAlarms(cmd *cobra.Command, alarms []alarmJSON, asJSON bool) error {
	var rows [][]string
	for _, alarm := range alarms {
		rows = append(rows, []string{alarm.Kind, alarm.MemberID, alarm.Detail})
	}
	return clikit.PrintList(cmd, asJSON, alarms, rows, "")
}
