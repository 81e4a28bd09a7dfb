package jobs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/jobs/codepack"
	"github.com/muster/muster/internal/jobs/jobfile"
	"github.com/muster/muster/internal/jobs/transfer"
	"github.com/muster/muster/internal/util/cmdtree"
	pb "github.com/muster/muster/proto/muster/v1"
)

func newJobSubmitCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "submit FILE",
		Short: "Queue a job, and print its id",
		Long: `Queue the job that an Azure ML command-job file describes, in YAML or JSON, and
print its id. The folder that "code" names is sent along, without what its
.amlignore or .gitignore lists, and without job files that hold storage
credentials. A FILE of - is standard input.`,
		Example: `  muster job submit job.yml
  muster job submit job.yml --name retry-2 --follow
  muster job submit job.yml --dry-run`,
		ValidArgsFunction: cmdtree.Positions(cmdtree.Files),
	}
	flags := clikit.AddClientFlags(cmd, 0)
	name := cmd.Flags().String("name", "", "the job's `id`, in place of the file's name key")
	follow := cmd.Flags().BoolP("follow", "f", false,
		"print the job's logs until it ends, and exit 1 unless it succeeds")
	dryRun := cmd.Flags().Bool("dry-run", false,
		"check the file and its code, and print the job as JSON without submitting it")
	cmdtree.Exclusive(cmd, "dry-run", "follow")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		file, err := readJobFile(cmd, args[0], *name)
		if err != nil {
			return err
		}
		if *dryRun {
			return printDryRun(cmd, file)
		}
		return flags.Run(func(ctx context.Context, c *client.Client, _ []string) error {
			job, err := submitJobFile(ctx, cmd, c, file)
			if err != nil {
				return err
			}
			id := job.GetSpec().GetId()
			if err := clikit.PrintResult(cmd, jobJSONOf(job), "%s", id); err != nil || !*follow {
				return err
			}
			return followToEnd(ctx, cmd, c, id)
		})(cmd, args)
	}
	return cmd
}

func readJobFile(cmd *cobra.Command, path, name string) (*jobfile.File, error) {
	from, err := clikit.OpenInput(cmd, path)
	if err != nil {
		return nil, err
	}
	defer from.Close()
	if path == "-" {
		path = "stdin"
	}
	file, err := jobfile.Read(path, from)
	if err != nil {
		return nil, err
	}
	for _, warning := range file.Warnings {
		clikit.Notef(cmd, "warning: %s", warning)
	}
	if name != "" {
		file.Spec.Id = name
	}
	if err := request.Validate(ops.SubmitJob(file.Spec)); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return file, nil
}

func packCode(ctx context.Context, cmd *cobra.Command, to io.Writer, file *jobfile.File) error {
	folder := file.Code
	if _, err := os.Stat(folder); errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("the job's code, %s, does not exist; the path starts at the job file's folder", folder)
	}
	withhold := func(name string, content []byte) bool {
		secret := jobfile.HasCredentials(content)
		if secret {
			clikit.Notef(cmd, "%s is not sent with the code, since it holds storage credentials", name)
		}
		return secret
	}
	err := codepack.Pack(ctx, to, folder, codepack.Options{Inputs: file.Spec.GetInputs(), Withhold: withhold})
	if err != nil && ctx.Err() == nil {
		return fmt.Errorf("cannot send the code in %s: %w\nList what the job does not need in a file .amlignore there",
			folder, err)
	}
	return err
}

func printDryRun(cmd *cobra.Command, file *jobfile.File) (err error) {
	if file.Code != "" {
		archive, packed := io.Pipe()
		go func() { packed.CloseWithError(packCode(cmd.Context(), cmd, packed, file)) }()
		if file.Spec.Code, err = codepack.Name(archive); err != nil {
			return err
		}
	}
	for name := range file.Spec.GetSecrets() {
		file.Spec.Secrets[name] = "[hidden]"
	}
	return clikit.PrintJSON(cmd, clikit.RawJSON{Message: file.Spec})
}

func submitJobFile(ctx context.Context, cmd *cobra.Command, c *client.Client, file *jobfile.File) (*pb.Job, error) {
	if err := clikit.Reach(ctx, c); err != nil {
		return nil, err
	}
	defer clikit.NoteOutages(cmd, c)()
	if file.Code == "" {
		return c.SubmitJob(ctx, file.Spec)
	}
	slow := time.AfterFunc(2*time.Second, func() { clikit.Notef(cmd, "sending the code in %s", file.Code) })
	defer slow.Stop()
	return transfer.Submit(ctx, c, file.Spec, func(to io.Writer) error { return packCode(ctx, cmd, to, file) },
		c.SubmitJob)
}

func followToEnd(ctx context.Context, cmd *cobra.Command, c *client.Client, id string) error {
	// What counts is how the job ends, not whether all its logs could be read.
	if err := printLogs(ctx, cmd, c, id, client.LogOptions{Follow: true}); ctx.Err() != nil {
		clikit.Notef(cmd, "job %s goes on; 'muster job stop %s' ends it", id, id)
		return err
	} else if err != nil {
		clikit.Notef(cmd, "%v", err)
	}
	job, err := awaitJobEnd(ctx, cmd, c, id)
	return cmp.Or(err, jobFailure(job))
}
