package training

import (
	"encoding/json"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/launch"
	"github.com/muster/muster/internal/util/safetext"
	"github.com/muster/muster/internal/util/version"
)

func NewSidecarCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "sidecar",
		Short:   "Be a node for the torchrun back end, which speaks to it on stdin and stdout",
		Example: "  muster sidecar --protocol 2 --rdzv-id my-job --nnodes 2:3",
		Hidden:  true,
	}
	flags := addNodeFlags(cmd)
	grace := addGraceFlag(cmd)
	protocol := cmd.Flags().Int("protocol", 0, "the `version` of the messages")
	cmd.SetFlagErrorFunc(sendResult)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *protocol != launch.SidecarProtocol {
			return sendResult(cmd, fmt.Errorf(
				"muster %s speaks protocol %d, and the muster-rdzv package %d; install both from one release",
				version.Version, launch.SidecarProtocol, *protocol))
		}
		return sendResult(cmd, runSidecar(cmd, flags, grace()))
	}
	return cmd
}

func runSidecar(cmd *cobra.Command, flags *nodeFlags, grace launch.Grace) (err error) {
	// Schedulers signal every process of a job, and the ranks need their store while
	// they save their work. So only the end of stdin ends this one.
	ignored := make(chan os.Signal, 1)
	signal.Notify(ignored, syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM)
	clikit.QueueStderr(cmd)

	sidecar := launch.Sidecar{Grace: grace, Requests: cmd.InOrStdin(), Events: json.NewEncoder(cmd.OutOrStdout())}
	if sidecar.Node, err = flags.config(cmd); err == nil && !cmd.Flags().Changed("nnodes") {
		err = flags.checkNotAlone(cmd)
	}
	if err != nil {
		complaint, _, _ := strings.Cut(err.Error(), "\n") // without the pointer to this command's help
		return clikit.ExitErrorf(clikit.ExitBadInput, "%s", complaint)
	}
	sidecar.Node.Notify = clikit.Notifier(cmd.Root())
	endpoints, disconnect, err := flags.attach(cmd.Context(), &sidecar.Node)
	if err != nil {
		return err
	}
	defer disconnect()
	sidecar.Env = flags.ChildEnv(endpoints)
	return sidecar.Run(cmd.Context())
}

// sendResult leaves it to the launcher to tell the user.
func sendResult(cmd *cobra.Command, err error) error {
	result := launch.SidecarResult{Status: clikit.ExitStatus(jobResult(err))}
	if err != nil {
		result.Message = safetext.Lines(err.Error())
	}
	_ = clikit.PrintJSON(cmd, launch.SidecarEvent{Result: &result}) // it may have gone
	return clikit.ExitErrorf(result.Status, "")
}
