// Package synccli is the command line of muster-sync.
package synccli

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"path"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/jobs/jobfile"
	"github.com/muster/muster/internal/jobs/storage"
	"github.com/muster/muster/internal/util/cmdtree"
	"github.com/muster/muster/internal/util/safetext"
	"github.com/muster/muster/internal/util/version"
)

const (
	exitFailed = 1
	exitUsage  = 2
)

type program struct {
	remote         storage.Opener
	stdout, stderr io.Writer
	file           string
	// begun is set once the command line and the storage block have been validated.
	begun  bool
	config storage.Config
}

func (p *program) rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "muster-sync",
		Short: "Copy folders to and from shared_fs, S3, GCS, Azure or HDFS storage",
		Long: `Copy folders to and from the storage that a checkpoint_storage block describes,
in a job file or any other YAML or JSON file. Credentials come from the block or
the environment. A PATH starts at the storage's root. Nothing is ever deleted.

Exit status: 0 done, 1 failed, 2 bad usage or input.`,
		Example: "  muster-sync up ./runs resnet/runs --storage job.yml",
		Version: version.Version,
	}
	for _, cmd := range []*cobra.Command{p.upCommand(), p.downCommand(), p.listCommand()} {
		cmd.Flags().StringVarP(&p.file, "storage", "s", "",
			"the `file` that has the checkpoint_storage block (required)")
		cmdtree.Require(cmd, func([]string) bool { return p.file != "" },
			"--storage must name a file that has a checkpoint_storage block")
		root.AddCommand(cmd)
	}
	root.AddCommand(&cobra.Command{
		Use: storage.ServeCommand, Hidden: true,
		RunE: func(*cobra.Command, []string) error {
			p.begun = true
			return storage.Serve(p.remote)
		},
	})
	return cmdtree.Finish(root)
}

// Main runs muster-sync, and returns its exit status.
func Main(ctx context.Context, remote storage.Opener, args []string, stdout, stderr io.Writer) int {
	p := &program{remote: remote, stdout: stdout, stderr: stderr, config: storage.Config{Trusted: true}}
	root := p.rootCommand()
	root.SetOut(stdout)
	root.SetErr(stderr)
	_, err := cmdtree.Execute(ctx, root, args)
	if err == nil {
		return 0
	}
	p.notef("%v", err)
	if !p.begun {
		return exitUsage
	}
	return exitFailed
}

func (p *program) notef(format string, args ...any) {
	_, _ = fmt.Fprintln(p.stderr, "muster-sync:", safetext.Lines(fmt.Sprintf(format, args...)))
}

// begin reads the storage block, and converts a PATH argument to the form that a store takes.
func (p *program) begin(folder string) (_ string, err error) {
	if p.config.Block, p.config.Secrets, err = jobfile.ReadStorage(p.file); err != nil {
		return "", err
	}
	// "muster job show" prints paths with the root before them.
	if below, ok := strings.CutPrefix(folder+"/", strings.TrimSuffix(p.config.String(), "/")+"/"); ok {
		folder = below
	}
	clean := path.Clean(strings.TrimLeft(folder, "/"))
	if !fs.ValidPath(clean) || strings.Contains(folder, "://") {
		return "", fmt.Errorf("%q is not a path in %s", folder, p.config)
	}
	p.begun = true
	return path.Join("/", clean)[1:], nil
}

func (p *program) open(ctx context.Context) (storage.Store, error) {
	return storage.OpenWith(ctx, p.config, p.remote)
}

// withFiles calls use with the files below a PATH. It fails if there are none.
func (p *program) withFiles(ctx context.Context, folder string,
	use func(_ storage.Store, folder string, _ []storage.Object) error) error {
	folder, err := p.begin(folder)
	if err != nil {
		return err
	}
	store, err := p.open(ctx)
	if err != nil {
		return err
	}
	defer store.Close()
	found, err := store.List(ctx, folder)
	if err != nil {
		return err
	}
	if len(found) == 0 {
		return fmt.Errorf("%s has no files below %q", p.config, folder+"/")
	}
	return use(store, folder, found)
}

func (p *program) listCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "list [PATH]",
		Short:   "Print the time, size and name of each file below PATH",
		Example: "  muster-sync list resnet --storage job.yml",
		Args:    cmdtree.Args(0, 1),
		Aliases: []string{"ls"},
		RunE: func(cmd *cobra.Command, args []string) error {
			return p.withFiles(cmd.Context(), strings.Join(args, ""),
				func(_ storage.Store, _ string, found []storage.Object) error {
					for _, o := range found {
						stored := o.Stored.UTC().Format(time.RFC3339)
						_, err := fmt.Fprintf(p.stdout, "%s %12d %s\n", stored, o.Size, safetext.Cell(o.Name))
						if err != nil {
							return err
						}
					}
					return nil
				})
		},
	}
}
