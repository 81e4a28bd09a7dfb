package storage

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/muster/muster/internal/util/iofunc"
	"github.com/muster/muster/internal/util/wholefile"
)

const (
	// MaxFiles bounds a list, and the files that one workspace stores.
	MaxFiles = 1_000_000
	// DraftPrefix begins the name of a file that is still being written, where renaming is what commits.
	DraftPrefix = wholefile.DraftPrefix
)

// StallLimit is how long a call may go without moving a byte.
const StallLimit = 3 * time.Minute

// stallLimit is shorter in tests.
var stallLimit = StallLimit

// refusal matches the words in which each type of storage refuses a caller that it knows. muster-sync passes on only
// the text of an error.
var refusal = regexp.MustCompile(`AccessDenied|AuthorizationPermissionMismatch|AccessControlException|` +
	`storage\.objects\.(get|list)|permission denied`)

// Denied reports whether an error says that the credentials do not allow a call, which no retry will change.
func Denied(err error) bool { return err != nil && refusal.MatchString(err.Error()) }

// ErrTooMany is for a list that would pass MaxFiles.
var ErrTooMany = fmt.Errorf("there are over %d files", MaxFiles)

// Object is a stored file.
type Object struct {
	// Name is its path below the folder that was listed.
	Name string `json:"name"`
	Size int64  `json:"size"`
	// Stored is when it was written there, by the storage's clock.
	Stored time.Time `json:"stored"`
	// Mode is its permissions, or zero if the storage keeps none.
	Mode fs.FileMode `json:"mode,omitempty"`
}

// Umask is the permissions that a copy of the file must not have.
func (o Object) Umask() fs.FileMode {
	if o.Mode == 0 {
		return 0
	}
	return fs.ModePerm &^ o.Mode
}

// Store is a tree of files, named by slash paths. It is safe for concurrent use.
type Store interface {
	// Put replaces a file once from has reached io.EOF. After any other error the
	// key is as it was. size is a hint. It keeps to PermissionsOf(ctx).
	Put(ctx context.Context, key string, size int64, from io.Reader) error
	Get(ctx context.Context, key string, to io.Writer) error
	// List returns the files below a folder, which may be "" or missing.
	List(ctx context.Context, folder string) ([]Object, error)
	Close() error
}

// An Opener opens the storage that a Config describes.
type Opener func(context.Context, Config) (Store, error)

// Open opens any storage, through muster-sync unless it is shared_fs.
func Open(ctx context.Context, cfg Config) (Store, error) { return OpenWith(ctx, cfg, startHelper) }

// OpenWith is Open for a program that has the other types itself. The store's
// errors are one short line without credentials, and its calls hang only on a dead mount.
func OpenWith(ctx context.Context, cfg Config, remote Opener) (Store, error) {
	if err := cfg.checkTrust(); err != nil {
		return nil, err
	}
	if cfg.Block.GetType() == "shared_fs" {
		remote = openSharedFS
	}
	g := guarded{censor: newCensor(cfg)}
	var err error
	if g.Store, err = remote(ctx, cfg); err != nil {
		return nil, g.clean(err)
	}
	return g, nil
}

type guarded struct {
	Store
	censor
}

// call runs a call that must write what it moves to progress. That also stops a copy that does not watch its context.
func (g guarded) call(ctx context.Context, key string, run func(_ context.Context, progress io.Writer) error) error {
	if key != "" && !fs.ValidPath(key) {
		return fmt.Errorf("%q is not a plain relative path in UTF-8", key)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	moved, stop := Watchdog(stallLimit, cancel)
	defer stop()
	err := run(ctx, iofunc.Writer(func(data []byte) (int, error) {
		moved()
		return len(data), ctx.Err()
	}))
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return g.clean(err)
}

func (g guarded) Put(ctx context.Context, key string, size int64, from io.Reader) error {
	if key == "" {
		return errors.New("a file needs a name")
	}
	return g.call(ctx, key, func(ctx context.Context, progress io.Writer) error {
		return g.Store.Put(ctx, key, size, io.TeeReader(from, progress))
	})
}

func (g guarded) Get(ctx context.Context, key string, to io.Writer) error {
	return g.call(ctx, key, func(ctx context.Context, progress io.Writer) error {
		return g.Store.Get(ctx, key, io.MultiWriter(to, progress))
	})
}

// List leaves out drafts, and names that would lead out of a folder that they are copied to.
func (g guarded) List(ctx context.Context, folder string) (found []Object, _ error) {
	err := g.call(ctx, folder, func(ctx context.Context, _ io.Writer) (err error) {
		found, err = g.Store.List(ctx, folder)
		return err
	})
	found = slices.DeleteFunc(found, func(o Object) bool {
		return !fs.ValidPath(o.Name) || o.Name == "." || strings.Contains("/"+o.Name, "/"+DraftPrefix)
	})
	slices.SortFunc(found, func(a, b Object) int { return strings.Compare(a.Name, b.Name) })
	return found, err
}
