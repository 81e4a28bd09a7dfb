package operator

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/backup"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/cli/serverflags"
	"github.com/muster/muster/internal/util/cmdtree"
	"github.com/muster/muster/internal/util/safetext"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server"
)

const (
	backupStepTimeout = 30 * time.Second
	skipHashUsage     = "do not require the final SHA-256, as for a data directory's state.bin; each record's " +
		"checksum is still checked"
)

func NewSnapshotCommand() *cobra.Command {
	return cmdtree.Group(&cobra.Command{
		Use:     "snapshot",
		Short:   "Back the cluster up, check a backup, or restore one",
		Example: "  muster snapshot save backup.snap\n  muster snapshot status backup.snap",
	}, newSnapshotSaveCommand(), newSnapshotStatusCommand(), newSnapshotRestoreCommand())
}

type backupJSON struct {
	File     string `json:"file"`
	Bytes    int64  `json:"bytes"`
	SHA256   string `json:"sha256"`
	Revision int64  `json:"revision"`
}

func newSnapshotSaveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "save FILE",
		Short: "Write the whole state of a running cluster to a file",
		Long: `Write the whole state of a running cluster to a file, with every write acknowledged by now and
the code of every job that has not ended. The cluster keeps serving.
FILE is replaced only once the backup is on disk and has been read back.`,
		Example:           "  muster snapshot save /backups/muster-$(date +%F).snap",
		ValidArgsFunction: cmdtree.Positions(cmdtree.Files),
	}
	flags := clikit.AddClientFlags(cmd, backupStepTimeout)
	cmd.Flags().Lookup("timeout").Usage = "give up after this long without progress; 0 means never"
	cmd.RunE = flags.RunInSteps(func(ctx context.Context, c *client.Client, args []string) error {
		var revision int64
		do := func(ctx context.Context, req *pb.Request) (*pb.Response, error) {
			ctx, cancel := flags.Bound(ctx)
			defer cancel()
			response, err := c.Do(ctx, req)
			revision = response.GetRevision()
			return response, err
		}
		note := clikit.ProgressNotes(cmd)
		file, err := backup.Save(ctx, do, args[0], func(done, size int64) {
			if done < size {
				note("%s of %s (%d%%)", humanize.IBytes(uint64(done)), humanize.IBytes(uint64(size)), 100*done/size)
			}
		})
		if err != nil {
			return err
		}
		return clikit.PrintResult(cmd, backupJSON{args[0], file.Size, fmt.Sprintf("%x", file.Digest), revision},
			"saved revision %d in %s (%s)", revision, safetext.Cell(args[0]), humanize.IBytes(uint64(file.Size)))
	})
	return cmd
}

func newSnapshotStatusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status FILE",
		Short: "Check a backup, and say what it holds",
		Long: `Check a backup by loading all of it, and say what it holds. It needs no cluster.
Exit with 2 if the file is damaged or is not a backup.`,
		Example:           "  muster snapshot status backup.snap",
		ValidArgsFunction: cmdtree.Positions(cmdtree.Files),
	}
	clikit.AddJSONFlag(cmd)
	bare := cmd.Flags().Bool("skip-hash-check", false, skipHashUsage)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		found, err := server.InspectBackup(server.RestoreOptions{File: args[0], Bare: *bare})
		if err != nil {
			return err
		}
		warnOfMissingCode(cmd, "the backup", found.WithoutCode)
		var codeBytes int64
		for _, archive := range found.Code {
			codeBytes += archive.Code.GetBytes()
		}
		file := backupJSON{args[0], found.Size, fmt.Sprintf("%x", found.Digest), found.State.GetRevision()}
		result := struct {
			backupJSON
			Keys         int64    `json:"keys"`
			Leases       int64    `json:"leases"`
			CodeArchives int      `json:"code_archives"`
			CodeBytes    int64    `json:"code_bytes"`
			WithoutCode  []string `json:"jobs_without_code"`
		}{
			file, found.State.GetKeys(), found.State.GetLeases(), len(found.Code), codeBytes,
			append([]string{}, found.WithoutCode...),
		}
		return clikit.PrintDetails(cmd, result, append(stateRows(found.State),
			[]string{"Code archives:", fmt.Sprintf("%d (%s)", len(found.Code), humanize.IBytes(uint64(codeBytes)))},
			[]string{"Size:", humanize.IBytes(uint64(file.Bytes))}, []string{"SHA-256:", file.SHA256}))
	}
	return cmd
}

// warnOfMissingCode names the first few of the jobs.
func warnOfMissingCode(cmd *cobra.Command, holder string, jobs []string) {
	const maxNamed = 10
	if len(jobs) == 0 {
		return
	}
	named := safetext.Cell(strings.Join(jobs[:min(len(jobs), maxNamed)], ", "))
	if len(jobs) > maxNamed {
		named += fmt.Sprintf(" and %d more", len(jobs)-maxNamed)
	}
	clikit.Notef(cmd,
		"warning: %s lacks the code of these jobs, which will fail unless they are submitted again: %s", holder, named)
}

func stateRows(state *pb.Status) [][]string {
	return [][]string{
		{"Revision:", fmt.Sprint(state.GetRevision())},
		{"Keys:", fmt.Sprintf("%d (%s)", state.GetKeys(), humanize.IBytes(uint64(state.GetDataBytes())))},
		{"Leases:", fmt.Sprint(state.GetLeases())},
	}
}

func newSnapshotRestoreCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "restore FILE",
		Short: "Make a member's data directory from a backup",
		Long: `Make a new data directory from a backup, for one member of a new cluster. Run it for each member,
with the same file, --initial-cluster and token, and then start them. The flags are etcdutl's.

Keys, leases and jobs come back as they were saved. Runs that were under way are abandoned. The
revision jumps ahead and history is dropped, so earlier watches and waits are told to read again.`,
		Example: `  muster snapshot restore backup.snap --name a --data-dir /var/lib/muster \
    --initial-cluster a=http://10.0.0.1:2380,b=http://10.0.0.2:2380,c=http://10.0.0.3:2380`,
		ValidArgsFunction: cmdtree.Positions(cmdtree.Files),
	}
	given := serverflags.AddRestored(cmd)
	var options server.RestoreOptions
	flags := cmd.Flags()
	flags.BoolVar(&options.Bare, "skip-hash-check", false, skipHashUsage)
	flags.Int64Var(&options.RevisionBump, "bump-revision", 0,
		"raise the revision by this `amount` (default: past any that the old cluster can have reached)")
	compacted := flags.Bool("mark-compacted", true, "drop history, which is always done")
	walDir := flags.String("wal-dir", "", "")
	flags.Uint64("initial-memory-map-size", 0, "")
	flags.Lookup("wal-dir").Hidden, flags.Lookup("initial-memory-map-size").Hidden = true, true
	clikit.AddJSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		config, err := given.Config()
		switch {
		case err != nil:
			return cmdtree.Usagef(cmd, "%w", err)
		case !*compacted:
			return cmdtree.Usagef(cmd,
				"a restore always drops history, or watchers from before would miss that it happened")
		case *walDir != "":
			clikit.Notef(cmd, "warning: --wal-dir is ignored; the log is kept in --data-dir")
		}
		options.File = args[0]
		restored, cluster, err := server.Restore(config, options)
		if err != nil {
			return err
		}
		warnOfMissingCode(cmd, "the backup", restored.WithoutCode)
		result := map[string]any{
			"data_dir": config.DataDir, "cluster_id": fmt.Sprintf("%016x", cluster),
			"revision": restored.State.GetRevision(), "keys": restored.State.GetKeys(),
		}
		return clikit.PrintResult(cmd, result,
			"restored revision %d (%d keys) in %s, for member %s of the new cluster %016x",
			restored.State.GetRevision(), restored.State.GetKeys(), safetext.Cell(config.DataDir),
			safetext.Cell(config.Name), cluster)
	}
	return cmd
}
