package synccli

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/muster/muster/internal/jobs/outputs"
	"github.com/muster/muster/internal/jobs/storage"
	"github.com/muster/muster/internal/jobs/workspace"
	"github.com/muster/muster/internal/util/cmdtree"
	"github.com/muster/muster/internal/util/wake"
	"github.com/muster/muster/internal/util/wholefile"
)

func (p *program) upCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "up DIR PATH",
		Short: "Copy the new and changed files in DIR to PATH",
		Long: `Copy the new and changed files in DIR to PATH. A file takes its name there only
when it is whole. With --every, go on through outages until SIGINT or SIGTERM, and
then copy once more; a second Ctrl-C ends that.`,
		Example: `  muster-sync up ./runs resnet/runs --storage job.yml
  muster-sync up ./runs resnet/runs --storage job.yml --every 30s`,
		Args:              cmdtree.Args(2, 2),
		ValidArgsFunction: cmdtree.Positions(cmdtree.Directories),
	}
	period := cmd.Flags().Duration("every", 0, "keep copying, with this pause in between (default: copy once)")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if *period < 0 {
			return cmdtree.Usagef(cmd, "--every cannot be negative")
		}
		to, err := p.begin(args[1])
		if err != nil {
			return err
		}
		mirror, err := p.mirror(args[0], to)
		if err != nil {
			return err
		}
		ctx := cmd.Context()
		if *period > 0 {
			p.keepCopying(ctx, mirror, *period)
			ctx = context.WithoutCancel(ctx)
		}
		tally, err := mirror.Copy(ctx, 0)
		for _, why := range tally.LeftOut {
			p.notef("leaving out %s", why)
		}
		if err == nil || tally.Files > 0 {
			p.noteCopied(int64(tally.Files), tally.Bytes)
		}
		return err
	}
	return cmd
}

func (p *program) noteCopied(files, bytes int64) {
	p.notef("copied %s, %s", english.Plural(int(files), "file", ""), humanize.IBytes(uint64(bytes)))
}

func (p *program) mirror(dir, to string) (*outputs.Mirror, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	if _, err := os.Stat(dir + "/"); err != nil {
		return nil, err
	}
	target := path.Join(p.config.String(), to)
	if p.config.Block.GetType() == "shared_fs" && workspace.Within(target, strings.TrimSuffix(dir, "/")) {
		return nil, fmt.Errorf("the copy would lie inside %s, and be copied in its turn", dir)
	}
	mirror := &outputs.Mirror{
		Open: p.open, Dir: dir, Folders: []string{"."}, To: to,
		Grows: func(name string) bool {
			return strings.Contains(path.Base(name), "tfevents") || path.Ext(name) == ".log"
		},
	}
	// Without a ledger every run sends every file.
	if cache, err := os.UserCacheDir(); err == nil && os.MkdirAll(filepath.Join(cache, "muster-sync"), 0o700) == nil {
		block := p.config.Block
		route := []string{dir, to, p.config.String(), block.GetEndpointUrl(), block.GetAccountUrl()}
		sum := sha256.Sum256(fmt.Appendf(nil, "%q", route))
		mirror.Ledger = filepath.Join(cache, "muster-sync", fmt.Sprintf("%x.json", sum))
	}
	return mirror, nil
}

func (p *program) keepCopying(ctx context.Context, mirror *outputs.Mirror, period time.Duration) {
	for ok, lastError := true, ""; ok; ok = wake.After(ctx, period) {
		tally, err := mirror.Copy(ctx, outputs.Settle(period))
		if tally.Files > 0 {
			p.noteCopied(int64(tally.Files), tally.Bytes)
		}
		if err != nil && ctx.Err() == nil && err.Error() != lastError {
			p.notef("%v; trying again", err)
		}
		lastError = fmt.Sprint(err)
	}
}

func (p *program) downCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "down PATH DIR",
		Short:             "Copy the new and changed files below PATH to DIR",
		Example:           "  muster-sync down resnet/runs ./runs --storage job.yml",
		Args:              cmdtree.Args(2, 2),
		ValidArgsFunction: cmdtree.Positions(cmdtree.Nothing, cmdtree.Directories),
		RunE: func(cmd *cobra.Command, args []string) error {
			return p.withFiles(cmd.Context(), args[0],
				func(store storage.Store, folder string, found []storage.Object) error {
					return p.down(cmd.Context(), store, folder, found, args[1])
				})
		},
	}
}

func (p *program) down(ctx context.Context, store storage.Store, folder string, found []storage.Object,
	dir string) error {
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	var files, bytes atomic.Int64
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(outputs.FilesAtOnce)
	for _, o := range found {
		if has, err := root.Lstat(o.Name); err == nil && has.Size() == o.Size && has.ModTime().Equal(o.Stored) {
			continue
		}
		group.Go(func() error {
			get := func(to io.Writer) error { return store.Get(ctx, path.Join(folder, o.Name), to) }
			if err := wholefile.Write(root, o.Name, wholefile.Attributes{Umask: o.Umask()}, get); err != nil {
				return fmt.Errorf("cannot copy %q: %w", o.Name, err)
			}
			files.Add(1)
			bytes.Add(o.Size)
			return root.Chtimes(o.Name, o.Stored, o.Stored)
		})
	}
	err = group.Wait()
	p.noteCopied(files.Load(), bytes.Load())
	return err
}
